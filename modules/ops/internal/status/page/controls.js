// The controls. The admin token is kept only in this variable, so it is gone with the page.
let token = "", chosen, running;

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const findControl = (name) => JSON.parse($("controls").dataset.controls).find((control) => control.name === name);

function field(param, value = "") {
  const input = param.choices
    ? element("select", {}, ...[...(param.optional ? [""] : []), ...param.choices].map((choice) => new Option(choice)))
    : element("input", { autocomplete: "off" });
  Object.assign(input, { name: param.name, value, required: !param.optional });
  return element("label", {}, param.name + (param.optional ? " (optional)" : ""), input);
}

// Shows the form of a control. Nothing is sent until the operator submits it.
function choose(name, args = []) {
  running?.abort();
  chosen = findControl(name);
  $("control-title").textContent = $("control-run").textContent = chosen.label;
  $("control-help").textContent = chosen.help;
  $("control-confirm").textContent = chosen.confirm ?? "";
  $("control-params").replaceChildren(...(chosen.params ?? []).map((param, i) => field(param, args[i])));
  $("control-result").replaceChildren();
  $("control-run").disabled = false;
  askForToken();
  if (!$("control").open) $("control").showModal();
  (token ? $(chosen.confirm ? "control-close" : "control-run") : $("token")).focus();
}

function askForToken() {
  $("token").value = token;
  $("token").parentElement.hidden = !!token;
}

async function run() {
  const request = running = new AbortController();
  token = $("token").value.trim();
  showLine({ progress: "Working…" });
  try {
    const reply = await fetch("controls/" + chosen.name, {
      method: "POST", signal: request.signal, headers: { Authorization: "Bearer " + token },
      body: new URLSearchParams(new FormData($("control-form"))),
    });
    if (reply.status === 401) token = "";
    askForToken();
    let last = {}, partial = "";
    const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
    for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
      const lines = (partial + chunk.value).split("\n");
      partial = lines.pop();
      for (const line of lines) showLine(last = JSON.parse(line));
    }
    if (last.error === undefined && last.message === undefined) throw new Error(`HTTP ${reply.status}`);
  } catch (error) {
    if (!request.signal.aborted) showLine({ error: `No whole answer came, and the work may be partly done: ${error.message}` });
  }
  refresh();
}

function showLine({ progress, error, message, items = [], actions }) {
  $("control-run").disabled = error === undefined && message === undefined;
  const text = element("p", { className: "why" + (error ? " failed" : "") }, error ?? progress ?? message);
  $("control-result").replaceChildren(text, buttons(actions), ...items.map((item) =>
    element("div", { className: "item" },
      element("dl", {}, ...item.fields.flatMap(({ name, value }) => [element("dt", {}, name), element("dd", { className: "why" }, value)])),
      buttons(item.actions))));
}

function buttons(actions = []) {
  return element("p", { className: "buttons" }, ...actions.map(({ control, args, label }) => {
    const button = element("button", { type: "button" }, label ?? findControl(control).label);
    button.addEventListener("click", () => {
      choose(control, args);
      if (!chosen.confirm) run();
    });
    return button;
  }));
}

document.documentElement.classList.add("scripted");
document.addEventListener("click", (event) => {
  const { control, arg } = event.target.dataset;
  if (control) choose(control, [arg]);
});
$("control-form").addEventListener("submit", (event) => {
  event.preventDefault();
  run();
});
$("control-close").addEventListener("click", () => $("control").close());
// The event comes a moment after the dialog closes, when it may already be open again.
$("control").addEventListener("close", () => $("control").open || running?.abort());
