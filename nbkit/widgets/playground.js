// The playground's page half. The only markup that it takes is that of nbkit's views, from the kernel.

const PIECE_BYTES = 2 ** 22;

function controlsOf(page, settings, onPick) {
  const field = (label, tag, name, properties = {}) => {
    const input = make(tag, "", { name, ariaLabel: label, value: settings[name], ...properties });
    input.oninput = () => (settings[name] = input.value);
    return make("label", "nbkit-field", {}, make("span", "", { textContent: label }), input);
  };
  const strengths = make("div", "nbkit-strengths");
  const controls = make(
    "div", "nbkit-controls", {},
    field("model", "select", "model"),
    field("system", "textarea", "system", { rows: 1, placeholder: "A system prompt (optional)" }),
    strengths,
    ...page.model.get("_sliders").map((each) => slider(each, settings)),
    field("max tokens", "input", "max_tokens", { inputMode: "numeric" }),
    field("seed", "input", "seed", { inputMode: "numeric", placeholder: "drawn for each answer" }),
  );
  const [picker, ...others] = controls.querySelectorAll("[name]");

  function offerWhatItHonours() {
    settings.model = Number(picker.value);
    const chosen = page.model.get("_models").find(({ number }) => number === settings.model);
    for (const input of others) input.disabled = Boolean(chosen) && !chosen.honours.includes(input.name);
    offerStrengths(chosen?.strengths ?? []);
    onPick(chosen);
  }

  // They are made anew only for another model, since the list of models may change during a drag.
  function offerStrengths(sliders) {
    if (sliders.length && strengths.querySelector("input")?.name === sliders[0].name) return;
    for (const { name, given } of sliders) settings[name] ??= given;
    strengths.replaceChildren(...sliders.map((each) => slider(each, settings)));
    strengths.hidden = !sliders.length;
  }

  function listModels() {
    const listed = page.model.get("_models");
    // A model that is closed keeps its place, so that no message goes to another unasked.
    const closed = listed.some(({ number }) => number === settings.model) ? [] : [{ number: settings.model, label: "(closed)" }];
    picker.replaceChildren(...[...listed, ...closed].map(({ number, label }) => new Option(label, number)));
    picker.value = settings.model;
    offerWhatItHonours();
  }

  picker.oninput = offerWhatItHonours;
  picker.onfocus = page.root.onpointerenter = () => page.model.send({ type: "models" });
  page.on("change:_models", listModels);
  listModels();
  return controls;
}

function playground(page) {
  const { model } = page;
  const settings = { ...model.get("_settings") };
  let sending = null;
  let uploads = Promise.resolve();

  const [history, live, thumbnails, profile] = ["history", "live", "thumbnails", "profile"].map((name) => make("div", `nbkit-${name}`));
  const message = make("textarea", "", { rows: 2, placeholder: "Your message", ariaLabel: "Your message" });
  const files = make("input", "", { type: "file", accept: "image/*", multiple: true, hidden: true });
  const copied = make("pre", "nbkit-copied");
  const send = button("Send", sendMessage);
  const stop = button("Stop", () => page.ask({ type: "stop" }));
  const add = button("Add image", () => files.click());
  const copy = button("Copy as a cell", copyCell);
  const clear = button("Clear", () => page.ask({ type: "clear" }));
  const attached = make("div", "nbkit-line", {}, thumbnails, button("Remove", () => page.ask({ type: "detach" })));
  send.classList.add("nbkit-primary");
  page.root.classList.add("nbkit-playground");
  page.root.append(
    controlsOf(page, settings, (chosen) => (add.hidden = !chosen?.sees)),
    make("div", "nbkit-transcript", { role: "log", ariaLabel: "Chat", tabIndex: 0 }, live, history),
    attached, message, files,
    make("div", "nbkit-line nbkit-actions", {}, send, stop, add, copy, clear),
    page.status, copied, profile,
  );
  page.usualStatus = () => "Enter sends, and Shift-Enter starts a new line.";

  function sendMessage() {
    if (!model.get("_busy")) sending ??= handOver(message.value).then(() => (sending = null));
  }

  // The text stays in its box until the kernel has taken it.
  async function handOver(text) {
    await uploads;
    if (!text.trim() && !model.get("_thumbnails")) return;
    const { problem } = await page.ask({ type: "send", text, settings });
    if (!problem) message.value = message.value.replace(text, "");
  }

  async function upload(chosen) {
    const problems = [];
    for (const file of chosen) {
      let start = 0;
      let problem;
      do {
        const about = { type: "upload", model: settings.model, name: file.name, size: file.size, start };
        const read = file.slice(start, (start += PIECE_BYTES)).arrayBuffer();
        ({ problem } = await read.then((piece) => page.ask(about, [piece]), (error) => ({ problem: `${file.name}: ${error.message}` })));
      } while (!problem && start < file.size);
      if (problem) problems.push(problem);
    }
    page.report(problems.join("\n"));
  }

  // The cell is shown too, since a page may not be allowed to use the clipboard.
  async function copyCell() {
    const { value } = await page.ask({ type: "copy" });
    if (!value) return;
    Object.assign(copied, { textContent: value, hidden: false });
    navigator.clipboard?.writeText(value).then(() => (copy.textContent = "Copied"), () => {});
  }

  message.onkeydown = (event) => {
    if (!isEnter(event) || event.shiftKey) return;
    event.preventDefault();
    sendMessage();
  };
  files.onchange = () => {
    const chosen = [...files.files];
    uploads = uploads.then(() => upload(chosen));
    files.value = "";
  };
  page.onMessage("unsent", async ({ text }) => {
    await sending;
    message.value = [text, message.value].filter(Boolean).join("\n");
  });

  const drawn = {
    _outputs: ({ record }) => {
      history.innerHTML = record.data["text/html"];
      Object.assign(copy, { textContent: "Copy as a cell", hidden: !history.firstChild });
      copied.hidden = true;
    },
    _live: (html) => (live.innerHTML = html),
    _profile: (html) => (profile.innerHTML = html),
    _thumbnails: (html) => {
      thumbnails.innerHTML = html;
      attached.hidden = !html;
    },
    _busy: (busy) => {
      if ([send, stop].includes(document.activeElement)) message.focus({ preventScroll: true });
      send.disabled = clear.disabled = busy;
      stop.disabled = !busy;
    },
  };
  for (const [name, draw] of Object.entries(drawn)) {
    page.on(`change:${name}`, () => draw(model.get(name)));
    draw(model.get(name));
  }
}

export default widget(playground);
