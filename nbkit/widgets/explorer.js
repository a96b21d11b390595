// The explorer's page half.

const MOVES = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -10, ArrowDown: 10, Home: -Infinity, End: Infinity };

function explorer(page) {
  const { model } = page;
  const settings = { ...model.get("_settings") };
  let at = null;
  let focusRows = false;
  let branching = false;

  const tree = make("div", "nbkit-tree", { role: "group", ariaLabel: "Branches" });
  const text = make("pre", "nbkit-text", { tabIndex: 0, ariaLabel: "Tokens: arrow keys move, Enter lists alternatives" });
  const ending = make("pre", "nbkit-ending");
  const stop = button("Stop", () => page.ask({ type: "stop" }));
  const rows = make("div", "nbkit-rows");
  const own = make("input", "nbkit-own", { placeholder: "Or type your own, with its leading space", ariaLabel: "Your own text" });
  const count = make("div", "nbkit-quiet");
  const sliders = make("div", "nbkit-sliders", {}, ...model.get("_sliders").map((each) => slider(each, settings, askLab)), count);
  const panel = make("div", "nbkit-panel", { hidden: true }, make("div", "nbkit-choices", {}, rows, own), sliders);
  const inside = insidePanel(page, text);
  page.root.classList.add("nbkit-explorer");
  page.root.append(tree, text, ending, make("div", "nbkit-line", {}, stop, page.status), panel, inside.root);
  page.usualStatus = () =>
    at === null ? "Click a token, or use the arrow keys, to see what else could have come there." : `Token ${at}. Pick an alternative to follow it.`;

  function askLab() {
    if (at !== null && !model.get("_busy")) page.ask({ type: "lab", branch: model.get("selected"), at, settings });
  }

  function pick(position) {
    text.children[at]?.classList.remove("nbkit-picked");
    at = position;
    panel.hidden = at === null || model.get("_busy");
    inside.leave(panel.hidden);
    rows.classList.add("nbkit-stale");
    rows.inert = true;
    text.children[at]?.classList.add("nbkit-picked");
    text.children[at]?.scrollIntoView({ block: "nearest" });
    stop.hidden = !model.get("_busy");
    askLab();
    page.drawStatus();
  }

  async function branch(token) {
    if (branching) return;
    branching = true;
    text.focus({ preventScroll: true });
    const { problem } = await page.ask({ type: "branch", branch: model.get("selected"), at, token });
    if (!problem) own.value = "";
    branching = false;
  }

  function drawTree() {
    const nodes = model.get("_tree");
    const subtree = (index) => {
      const { parent, at: from, label } = nodes[index];
      const choose = button(parent === null ? label : `${from}: ${label}`, () => page.ask({ type: "select", branch: index }));
      choose.ariaPressed = String(index === model.get("selected"));
      const children = nodes.flatMap((node, child) => (node.parent === index ? [subtree(child)] : []));
      return make("div", "nbkit-node", {}, choose, make("div", "nbkit-children", {}, ...children));
    };
    const focused = tree.contains(document.activeElement);
    tree.replaceChildren(subtree(0));
    if (focused) tree.querySelector("[aria-pressed=true]")?.focus();
    ending.textContent = nodes[model.get("selected")]?.ending ?? "";
  }

  function drawTokens({ start, tokens }) {
    while (text.children.length > start) text.lastChild.remove();
    const spans = document.createDocumentFragment();
    for (const [textContent, style] of tokens) {
      const span = tokenSpan(textContent);
      span.style.cssText = style;
      spans.append(span);
    }
    text.append(spans);
    text.children[at]?.classList.add("nbkit-picked");
    if (model.get("_busy")) text.scrollTop = text.scrollHeight;
  }

  function drawLab({ rows: found, rest, candidates }) {
    const line = (tag, kind, label, ...cells) => make(tag, `nbkit-row ${kind}`, {}, make("span", "nbkit-label", { textContent: label }), ...cells);
    const buttons = found.map((row) => {
      const follow = line("button", row.own ? "nbkit-taken" : "", row.label, bar("raw", row.raw), bar("drawn", row.drawn));
      return Object.assign(follow, { onclick: () => branch(row.id) });
    });
    const heads = ["the model's own", "what would be sampled"].map((textContent) => make("span", "", { textContent }));
    const others = line("div", "nbkit-quiet", "all others", bar("raw", rest.raw), bar("drawn", rest.drawn));
    rows.replaceChildren(line("div", "nbkit-quiet", "token", ...heads), ...buttons, others);
    rows.classList.remove("nbkit-stale");
    rows.inert = false;
    count.textContent = `${candidates.toLocaleString()} ${candidates === 1 ? "token is" : "tokens are"} in the draw.`;
    if (focusRows) buttons[0].focus();
    focusRows = false;
    if (!panel.hidden) inside.show(model.get("selected"), at); // only now, so that the alternatives come first
  }

  text.onclick = ({ target }) => target.parentNode === text && pick([...text.children].indexOf(target));
  text.onkeydown = (event) => {
    if (event.key in MOVES && text.children.length) {
      pick(Math.max(0, Math.min(text.children.length - 1, (at ?? -1) + MOVES[event.key])));
    } else if (event.key === "Enter" && at !== null) {
      focusRows = rows.inert;
      rows.querySelector("button")?.focus();
    } else return;
    event.preventDefault();
  };
  rows.onkeydown = (event) => {
    const next = { ArrowDown: event.target.nextSibling, ArrowUp: event.target.previousSibling, Escape: text }[event.key];
    next?.focus();
    if (next) event.preventDefault();
  };
  own.onkeydown = (event) => {
    if (isEnter(event) && own.value) branch(own.value);
    if (event.key === "Escape" && !event.isComposing) text.focus();
  };

  const onShow = (message) => message.branch === model.get("selected");
  page.onMessage("tokens", (message) => onShow(message) && message.start <= text.children.length && drawTokens(message));
  page.onMessage("lab", (message) => onShow(message) && message.at === at && drawLab(message));
  page.onMessage("problem", () => rows.inert && inside.leave(true));
  page.on("change:selected", () => {
    drawTree();
    pick(null);
  });
  page.on("change:_tree", drawTree);
  page.on("change:_busy", () => pick(page.problem ? null : at)); // a new request would clear the problem unread
  drawTree();
  pick(null);
}

export default widget(explorer);
