// A button that copies `text`, and shows it too, since a page may not be allowed to use the clipboard.

function render({ model, el }) {
  const button = Object.assign(document.createElement("button"), { className: "nbkit-button", textContent: "Copy as a cell" });
  const shown = Object.assign(document.createElement("pre"), { className: "nbkit-copied", hidden: true });
  button.onclick = () => {
    Object.assign(shown, { textContent: model.get("text"), hidden: false });
    navigator.clipboard?.writeText(model.get("text")).then(() => (button.textContent = "Copied"), () => {});
  };
  const reset = () => {
    Object.assign(button, { textContent: "Copy as a cell", hidden: !model.get("text") });
    shown.hidden = true;
  };
  model.on("change:text", reset);
  reset();
  el.append(button, shown);
}

export default { render };
