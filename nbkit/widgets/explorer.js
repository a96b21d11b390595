// The explorer's page half. Whatever a model wrote goes in through textContent, never as markup.

const SLIDERS = [
  { name: "temperature", label: "temperature", max: 2, step: 0.05 },
  { name: "top_k", label: "top-k", max: 100, step: 1 },
  { name: "top_p", label: "top-p", max: 1, step: 0.01 },
  { name: "min_p", label: "min-p", max: 1, step: 0.01 },
];
const MOVES = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -10, ArrowDown: 10, Home: -Infinity, End: Infinity };

function make(tag, className, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), { className }, properties);
  element.append(...children);
  return element;
}

function percent(share) {
  if (share < 1e-9) return "0";
  if (share < 1e-4) return "<0.01%";
  return `${share >= 0.1 ? (100 * share).toFixed(1) : (100 * share).toPrecision(2)}%`;
}

function bar(kind, share) {
  const fill = make("span", "nbkit-fill");
  fill.style.width = `${100 * Math.max(0, share)}%`;
  const number = make("span", "nbkit-number", { textContent: percent(share) });
  return make("span", `nbkit-bar nbkit-${kind}`, {}, make("span", "nbkit-track", {}, fill), number);
}

function render({ model, el }) {
  const settings = { ...model.get("_settings") };
  let at = null;
  let focusRows = false;

  const tree = make("div", "nbkit-tree", { role: "group", ariaLabel: "Branches" });
  const text = make("pre", "nbkit-text", { tabIndex: 0, ariaLabel: "Tokens: arrow keys move, Enter lists alternatives" });
  const stop = make("button", "nbkit-button", { textContent: "Stop", onclick: () => model.send({ type: "stop" }) });
  const status = make("pre", "nbkit-status", { role: "status" });
  const rows = make("div", "nbkit-rows");
  const own = make("input", "nbkit-own", { placeholder: "Or type your own, with its leading space", ariaLabel: "Your own text" });
  const count = make("div", "nbkit-quiet");
  const sliders = make("div", "nbkit-sliders", {}, ...SLIDERS.map(slider), count);
  const panel = make("div", "nbkit-panel", { hidden: true }, make("div", "nbkit-choices", {}, rows, own), sliders);
  const root = make("div", "nbkit-explorer tex2jax_ignore mathjax_ignore", {}, tree, text, make("div", "nbkit-line", {}, stop, status), panel);
  root.dataset.lmSuppressShortcuts = "true"; // or JupyterLab takes the arrow keys and Enter
  el.append(root);

  function slider({ name, label, max, step }) {
    const value = make("span", "nbkit-number", { textContent: settings[name] });
    const input = make("input", "", { type: "range", min: 0, max: Math.max(max, settings[name]), step, ariaLabel: label });
    input.value = settings[name];
    input.oninput = () => {
      value.textContent = settings[name] = input.valueAsNumber;
      askLab();
    };
    return make("label", "nbkit-slider", {}, make("span", "", { textContent: label }), input, value);
  }

  function askLab() {
    if (at !== null && !model.get("_busy")) model.send({ type: "lab", branch: model.get("selected"), at, settings });
  }

  function pick(position) {
    text.children[at]?.classList.remove("nbkit-picked");
    at = position;
    panel.hidden = at === null || model.get("_busy");
    rows.classList.add("nbkit-stale");
    rows.inert = true;
    text.children[at]?.classList.add("nbkit-picked");
    text.children[at]?.scrollIntoView({ block: "nearest" });
    askLab();
    drawStatus();
  }

  function branch(token) {
    model.send({ type: "branch", branch: model.get("selected"), at, token });
    text.focus({ preventScroll: true });
  }

  function drawStatus() {
    const busy = model.get("_busy");
    const usual = at === null ? "Click a token, or use the arrow keys, to see what else could have come there." : `Token ${at}. Pick an alternative to follow it.`;
    stop.hidden = !busy;
    status.textContent = model.get("_problem") || (busy ? "Generating…" : usual);
    status.classList.toggle("nbkit-problem", Boolean(model.get("_problem")));
  }

  function drawTree() {
    const nodes = model.get("_tree");
    const subtree = (index) => {
      const { parent, at: from, label } = nodes[index];
      const button = make("button", "nbkit-button", { textContent: parent === null ? label : `${from}: ${label}` });
      button.ariaPressed = String(index === model.get("selected"));
      button.onclick = () => {
        model.set("selected", index);
        model.save_changes();
        tree.querySelector("[aria-pressed=true]").focus();
      };
      const children = nodes.flatMap((node, child) => (node.parent === index ? [subtree(child)] : []));
      return make("div", "nbkit-node", {}, button, make("div", "nbkit-children", {}, ...children));
    };
    tree.replaceChildren(subtree(0));
  }

  function drawTokens({ start, tokens }) {
    while (text.children.length > start) text.lastChild.remove();
    const spans = document.createDocumentFragment();
    for (const [textContent, style] of tokens) {
      const span = make("span", textContent.replaceAll("\n", "") ? "" : "nbkit-blank", { textContent });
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
      const button = line("button", row.own ? "nbkit-taken" : "", row.label, bar("raw", row.raw), bar("drawn", row.drawn));
      button.onclick = () => branch(row.id);
      return button;
    });
    const heads = ["the model's own", "what would be sampled"].map((textContent) => make("span", "", { textContent }));
    const others = line("div", "nbkit-quiet", "all others", bar("raw", rest.raw), bar("drawn", rest.drawn));
    rows.replaceChildren(line("div", "nbkit-quiet", "token", ...heads), ...buttons, others);
    rows.classList.remove("nbkit-stale");
    rows.inert = false;
    count.textContent = `${candidates.toLocaleString()} ${candidates === 1 ? "token is" : "tokens are"} in the draw.`;
    if (focusRows) buttons[0].focus();
    focusRows = false;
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
    event.stopPropagation();
  };
  rows.onkeydown = (event) => {
    const next = { ArrowDown: event.target.nextSibling, ArrowUp: event.target.previousSibling, Escape: text }[event.key];
    next?.focus();
    if (next) event.preventDefault();
  };
  own.onkeydown = ({ key }) => key === "Enter" && own.value && branch(own.value);

  const handlers = {
    "msg:custom": (message) => {
      if (message.branch !== model.get("selected")) return;
      if (message.type === "tokens" && message.start <= text.children.length) drawTokens(message);
      if (message.type === "lab" && message.at === at) drawLab(message);
    },
    "change:selected": () => {
      drawTree();
      pick(null);
    },
    "change:_tree": drawTree,
    "change:_busy": () => pick(at),
    "change:_problem": drawStatus,
  };
  for (const [name, handler] of Object.entries(handlers)) model.on(name, handler);
  drawTree();
  drawStatus();
  model.send({ type: "ready" });
  return () => Object.entries(handlers).forEach(([name, handler]) => model.off(name, handler));
}

export default { render };
