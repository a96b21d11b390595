// The explorer's look inside: how the picked token formed, layer by layer, and what was attended to.

const STRONGEST_TINT = 0.7;

function tint(share) {
  return `rgba(59, 142, 208, ${(STRONGEST_TINT * Math.min(1, share)).toFixed(3)})`;
}

function cell(className, textContent) {
  return make("span", className, { textContent });
}

// A radio button under its own label, so that a group of them is one stop for Tab and moves with the arrow keys.
function choice(className, properties, ...cells) {
  return make("label", `nbkit-choice ${className}`, {}, make("input", "", { type: "radio", ...properties }), ...cells);
}

// `answer` is the element whose children are the answer's tokens.
function insidePanel(page, answer) {
  const group = Math.random().toString(36).slice(2);
  const picked = { layer: null, head: null };
  let place = null;
  let prompt = null;
  let lacksLens = true;

  const [lensTitle, attentionTitle] = [make("div", "nbkit-title"), make("div", "nbkit-title")];
  const columns = make("div", "nbkit-layer nbkit-quiet");
  const layers = make("div", "nbkit-layers", { role: "radiogroup", ariaLabel: "Layer" });
  const heads = make("div", "nbkit-heads", { role: "radiogroup", ariaLabel: "Head" });
  const [promptPart, answerPart] = [make("span", ""), make("span", "")];
  const context = make("pre", "nbkit-context", { tabIndex: 0, ariaLabel: "The text so far, tinted by attention" }, promptPart, answerPart);
  const legend = make("div", "nbkit-legend");
  const strongest = make("div", "nbkit-strongest");
  const weights = make("div", "", {}, heads, context, legend, strongest);
  const shown = make("div", "nbkit-where nbkit-quiet");
  const noAttention = make("div", "nbkit-quiet");
  const lens = make("div", "nbkit-lens", {}, lensTitle, columns, layers);
  const attention = make("div", "nbkit-attention", {}, attentionTitle, shown, noAttention, weights);
  const both = make("div", "nbkit-both", { hidden: true }, lens, attention);
  const remark = make("div", "nbkit-remark nbkit-quiet", { ariaLive: "polite" });
  const summary = make("summary", "", { textContent: "Inside the model" });
  const root = make("details", "nbkit-inside", { open: page.model.get("_unfolded"), hidden: true }, summary, remark, both);
  let tinted = [];

  function ask() {
    if (!place) return;
    const parts = root.open ? [...(prompt ? [] : ["prompt"]), ...(lacksLens ? ["lens"] : []), "attention"] : [];
    attention.ariaBusy = "true";
    page.ask({ type: "inside", ...place, ...picked, parts });
  }

  function drawPrompt(message) {
    prompt = message;
    promptPart.replaceChildren();
    for (const piece of prompt.pieces) promptPart.append(tokenSpan(piece));
    for (const index of prompt.media) promptPart.children[index].classList.add("nbkit-medium");
  }

  function drawLens({ token, after, rows }) {
    lacksLens = false;
    lensTitle.replaceChildren("How ", cell("nbkit-token", token), " formed");
    attentionTitle.replaceChildren("Attention from ", cell("nbkit-token", after), ", the token before it");
    columns.replaceChildren(cell("", "layer"), cell("", "its top token"), cell("nbkit-token", token), cell("", "rank"));
    const lines = rows.map(([top, topShare, share, rank], layer) => {
      const likeliest = make("span", "nbkit-top", {}, cell("nbkit-token", top), cell("nbkit-quiet", percent(topShare)));
      const input = { name: `${group}-layer`, value: layer, checked: layer === picked.layer };
      const cells = [cell("", layer), likeliest, bar("drawn", Math.max(share, 1e-9)), cell("nbkit-rank", rank.toLocaleString())];
      return choice(`nbkit-layer ${rank === 1 ? "nbkit-leads" : ""}`, input, ...cells);
    });
    layers.replaceChildren(...lines.reverse());
    const said = [...answer.children].slice(0, place.at).map(({ textContent }) => tokenSpan(textContent));
    answerPart.replaceChildren(...said, cell("nbkit-next", answer.children[place.at].textContent));
    remark.textContent = "";
    both.hidden = lens.inert = false;
    lens.ariaBusy = "false";
    context.scrollTop = context.scrollHeight;
  }

  function drawHeads(count) {
    if (heads.children.length !== count + 2) {
      const names = ["mean", ...Array(count).keys()];
      const chips = names.map((name) => choice("nbkit-head", { name: `${group}-head`, value: name }, cell("", name)));
      heads.replaceChildren(cell("nbkit-quiet", "head"), ...chips);
    }
    heads.querySelector(`[value="${picked.head ?? "mean"}"]`).checked = true;
  }

  function drawAttention({ layer, head, weights: found = [], labels, scale, problem }) {
    attention.ariaBusy = "false";
    strongest.inert = false;
    noAttention.textContent = problem ?? (found.length ? "" : `Layer ${layer} has no attention. Pick another.`);
    const wasHidden = weights.hidden;
    weights.hidden = !found.length;
    shown.textContent = "";
    if (weights.hidden) return;
    shown.textContent = `layer ${layer}, ${head === null ? "mean of its heads" : `head ${head}`}`;
    picked.layer = layer;
    layers.querySelector(`[value="${layer}"]`).checked = true;
    drawHeads(prompt.heads[layer]);
    if (wasHidden) context.scrollTop = context.scrollHeight;

    const spanOf = (index) => promptPart.children[index] ?? answerPart.children[index - prompt.pieces.length];
    const reveal = (index) => (context.scrollTop = spanOf(index).offsetTop - context.clientHeight / 2);
    for (const span of tinted) Object.assign(span, { title: "" }).style.background = "";
    tinted = found.map(([index, share]) => {
      const span = Object.assign(spanOf(index), { title: percent(share) });
      span.style.background = index ? tint(share / scale) : `rgba(128, 128, 128, ${0.6 * share})`;
      return span;
    });
    const ramp = make("span", "nbkit-ramp");
    ramp.style.background = `linear-gradient(to right, ${tint(0)}, ${tint(1)})`;
    legend.replaceChildren("0", ramp, percent(scale), cell("nbkit-quiet", " · the first token is grey, and off this scale"));
    strongest.replaceChildren(
      ...labels.map((label, order) => {
        const [index, share] = found[order];
        const where = cell("nbkit-quiet", index ? (index < prompt.pieces.length ? "prompt" : "answer") : "first token");
        const cells = [cell("nbkit-label", label), where, bar(index ? "drawn" : "raw", share)];
        return make("button", "nbkit-row", { title: "Scroll to it", onclick: () => reveal(index) }, ...cells);
      }),
    );
  }

  function fail(problem) {
    remark.textContent = problem;
    both.hidden = true;
  }

  page.onMessage("inside", (message) => {
    const { part, branch, at, layer, head, problem } = message;
    if (part === "prompt" && !problem) return prompt || drawPrompt(message); // it is the same on every branch
    if (branch !== place?.branch || at !== place?.at) return;
    if (part !== "attention") return problem ? fail(problem) : lacksLens && prompt && drawLens(message);
    const wantedHead = picked.head < prompt?.heads[layer] ? picked.head : null;
    if (lacksLens || !(problem || (layer === (picked.layer ?? layer) && head === wantedHead))) return;
    if (prompt.heads[layer]) picked.head = head;
    drawAttention(message);
  });
  layers.onchange = ({ target }) => {
    picked.layer = Number(target.value);
    ask();
  };
  heads.onchange = ({ target }) => {
    picked.head = target.value === "mean" ? null : Number(target.value);
    ask();
  };
  root.ontoggle = ask;
  both.addEventListener("keydown", ({ key }) => key === "Escape" && answer.focus());

  return {
    root,
    // What is on show is of another token from now on.
    leave(hidden) {
      place = null;
      lacksLens = lens.inert = strongest.inert = true;
      lens.ariaBusy = attention.ariaBusy = "true";
      root.hidden ||= hidden;
      both.hidden ||= hidden;
    },
    show(branch, at) {
      if (place) return;
      place = { branch, at };
      root.hidden = false;
      if (both.hidden && !remark.textContent) remark.textContent = "Reading the layers…";
      ask();
    },
  };
}
