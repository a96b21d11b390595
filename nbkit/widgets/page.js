// What the page halves of both widgets share. Whatever a person or a model wrote goes in as text, never as markup.

const PATIENCE_MS = 500;

function make(tag, className, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), { className }, properties);
  element.append(...children);
  return element;
}

function button(textContent, onclick) {
  return make("button", "nbkit-button", { textContent, onclick });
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

function tokenSpan(textContent) {
  return make("span", textContent.replaceAll("\n", "") ? "" : "nbkit-blank", { textContent });
}

function slider({ name, min, max, step, label = name.replaceAll("_", "-") }, settings, changed = () => {}) {
  const value = make("span", "nbkit-number", { textContent: settings[name] });
  const input = make("input", "", { type: "range", name, min, max: Math.max(max, settings[name]), step, ariaLabel: label });
  input.value = settings[name];
  input.oninput = () => {
    value.textContent = settings[name] = input.valueAsNumber;
    changed();
  };
  return make("label", "nbkit-field", {}, make("span", "", { textContent: label }), input, value);
}

// Enter also ends the composition of a word, as in Japanese. Safari marks that one only by its key code.
function isEnter(event) {
  return event.key === "Enter" && !event.isComposing && event.keyCode !== 229;
}

// One view of a widget: its element, its line to the kernel, and the status that says how that stands.
class Page {
  root = make("div", "nbkit-widget tex2jax_ignore mathjax_ignore");
  status = make("pre", "nbkit-status", { role: "status" });
  problem = "";
  usualStatus = () => "";
  #pending = new Map();
  #late = false;
  #timer;
  #closing = new AbortController();

  constructor(model) {
    this.model = model;
    this.onMessage("problem", ({ problem }) => this.report(problem));
    this.onMessage("reply", (reply) => this.#pending.get(reply.id)?.(reply));
    this.on("change:_busy", () => this.drawStatus());
    // JupyterLab would take the keys for its own shortcuts, and cancel line breaks. It keeps only the one that saves.
    // Version 4 hears a key on its way up. Version 3 hears it on its way down, but heeds the attribute.
    const saves = ({ key, ctrlKey, metaKey }) => (ctrlKey || metaKey) && key.toLowerCase() === "s";
    const claim = (event) => this.root.toggleAttribute("data-lm-suppress-shortcuts", !saves(event));
    window.addEventListener("keydown", claim, { capture: true, signal: this.#closing.signal });
    this.root.addEventListener("keydown", (event) => saves(event) || event.stopPropagation());
  }

  on(name, handler) {
    this.model.on(name, handler);
    this.#closing.signal.addEventListener("abort", () => this.model.off(name, handler));
  }

  onMessage(type, handler) {
    this.on("msg:custom", (message) => message.type === type && handler(message));
  }

  // Resolves to the kernel's reply, which has a `value` or a `problem`. A kernel that is running a cell replies after it.
  ask(message, buffers = []) {
    const id = Math.random();
    if (!this.#pending.size) this.#awaitReply();
    this.report("");
    return new Promise((resolve) => {
      this.#pending.set(id, (reply) => {
        this.#pending.delete(id);
        this.#awaitReply();
        this.report(reply.problem ?? this.problem);
        resolve(reply);
      });
      this.model.send({ ...message, id }, undefined, buffers);
    });
  }

  #awaitReply() {
    this.#late = false;
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => {
      this.#late = this.#pending.size > 0;
      this.drawStatus();
    }, PATIENCE_MS);
  }

  report(problem) {
    this.problem = problem;
    this.drawStatus();
  }

  drawStatus() {
    const usual = this.model.get("_busy") ? "Generating…" : this.usualStatus();
    this.status.textContent = this.#late ? "The kernel is busy. This will go on once it is free." : this.problem || usual;
    this.status.className = `nbkit-status ${this.#late ? "nbkit-waiting" : this.problem ? "nbkit-problem" : ""}`;
  }

  // The static record stays on show until the kernel has proved to be there.
  async open(parent) {
    parent.append(this.root);
    await this.ask({ type: "ready" });
    const record = this.model.get("_outputs").record.metadata.nbkit;
    this.root.append(make("style", "", { textContent: `.${record}:not(.nbkit-widget *) { display: none; }` }));
  }

  close() {
    this.#closing.abort();
    this.root.remove();
  }
}
