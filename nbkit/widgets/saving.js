// A saved reference to a widget reads "model not found" once its kernel is gone. So in JupyterLab and Notebook 7 the
// reference is taken out of the notebook, and the live widget is drawn over a static output. Other front ends render it as usual.

const WIDGET_VIEW = "application/vnd.jupyter.widget-view+json";

function* items(list) {
  for (let index = 0; index < (list?.length ?? 0); index++) yield [index, list.get(index)];
}

// The kernel updates these outputs too, but a page that was reloaded no longer hears of that.
function store(model, notebook) {
  const wanted = Object.values(model.get("_outputs"));
  for (const [, { outputs }] of items(notebook.cells)) {
    for (const [index, { data, metadata }] of items(outputs)) {
      const output = wanted.find((each) => each.metadata.nbkit === metadata.nbkit);
      if (output && (WIDGET_VIEW in data || data["text/html"] !== output.data["text/html"])) {
        outputs.set(index, { output_type: "display_data", ...structuredClone(output) });
      }
    }
  }
}

function drawOverOutputs(model, context, open) {
  const places = document.getElementsByClassName(model.get("_outputs").place.metadata.nbkit);
  const pages = new Map();
  const draw = () => {
    for (const place of places) if (!pages.has(place)) pages.set(place, open(place));
  };
  const observer = new MutationObserver(draw);
  const keep = () => store(model, context.model);
  const onMessage = ({ type }) => type === "displayed" && keep();
  const session = context.sessionContext;
  const onStatus = (_, status) => ["restarting", "autorestarting", "dead"].includes(status) && end();
  const signals = [[session.statusChanged, onStatus], [session.kernelChanged, end], [context.disposed, end]];

  function end() {
    observer.disconnect();
    model.off("change:_outputs", keep);
    model.off("msg:custom", onMessage);
    for (const [signal, slot] of signals) signal.disconnect(slot);
    for (const page of pages.values()) page.close();
  }

  observer.observe(document.body, { childList: true, subtree: true });
  model.on("change:_outputs", keep);
  model.on("msg:custom", onMessage);
  for (const [signal, slot] of signals) signal.connect(slot);
  keep();
  draw();
  return end;
}

// What anywidget takes, for a widget that `build` fills a Page with.
function widget(build) {
  const open = (model, parent) => {
    const page = new Page(model);
    build(page);
    page.open(parent);
    return page;
  };
  return {
    initialize({ model }) {
      const context = model.widget_manager?.context;
      if (context?.model?.cells && context.sessionContext) return drawOverOutputs(model, context, (place) => open(model, place));
    },
    render({ model, el }) {
      const page = open(model, el);
      return () => page.close();
    },
  };
}
