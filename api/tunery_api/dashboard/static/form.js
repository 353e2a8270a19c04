// Sends the form without leaving the page, so that a proxy's refusal or a dead server loses nothing.
(() => {
  const PATIENCE_MS = 5000;
  const form = () => document.getElementById("submit");
  if (!form()) return;
  let isSending = false;
  let saving = null;

  const held = (field) => (field.type === "checkbox" ? "checked" : "value");
  function typed() {
    const fields = form().querySelectorAll("textarea, select, input:not([type=hidden], [type=file], [type=password])");
    return Object.fromEntries([...fields].map((field) => [field.name, field[held(field)]]));
  }

  function fill(name, value) {
    const field = form().elements[name] ?? form().appendChild(Object.assign(document.createElement("textarea"), { name, hidden: true }));
    field[held(field)] = value;
  }

  // A browser restores only the fields of the page as it first came, and on a reload none.
  function save() {
    saving = clearTimeout(saving) ?? null;
    history.replaceState({ typed: typed() }, "");
  }

  function pointAtTheLine() {
    const box = document.querySelector("textarea[data-line]");
    if (!box) return;
    const lines = box.value.split("\n");
    const line = Number(box.dataset.line) - 1;
    const start = lines.slice(0, line).reduce((length, text) => length + text.length + 1, 0);
    box.focus({ preventScroll: true });
    box.setSelectionRange(start, start + (lines[line]?.length ?? 0));
    box.scrollTop = line * parseFloat(getComputedStyle(box).lineHeight) - box.clientHeight / 2;
  }

  function say(textContent) {
    Object.assign(document.getElementById("cause"), { hidden: false, textContent });
    scrollTo(0, 0);
  }

  const refuse = (cause) => say(`Not submitted: ${cause}. The form is as you left it.`);

  function contents(button) {
    const body = new FormData(form(), button);
    const { files: [file], dataset } = form().elements.file;
    // A model may be far too large to send, only to hear the command for it.
    if (file) body.set("file", file.slice(0, /\.onnx$/i.test(file.name) ? 0 : Number(dataset.mostBytes) + 1), file.name);
    return body;
  }

  async function exchange(address, body) {
    const sent = typed();
    const reply = await fetch(address, { method: "POST", body });
    if (reply.redirected && /^\/(jobs|batches)\//.test(new URL(reply.url).pathname)) return location.assign(reply.url);
    const page = new DOMParser().parseFromString(await reply.text(), "text/html");
    if (!page.getElementById("submit")) return refuse(page.querySelector(".message")?.textContent ?? `the server answered ${reply.status}`);
    const since = Object.entries(typed()).filter(([name, value]) => value !== sent[name]);
    for (const part of ["header.top", "main"]) document.querySelector(part).replaceWith(page.querySelector(part));
    for (const [name, value] of since) fill(name, value);
    save();
    scrollTo(0, 0);
    (form().elements.token ?? form().elements.script).focus({ preventScroll: true });
    pointAtTheLine();
  }

  // A text that came meanwhile would be lost with the reply, or hide it.
  function lock(isLocked) {
    const { script, file } = form().elements;
    script.readOnly = file.disabled = isSending = isLocked;
    form().ariaBusy = isLocked ? "true" : null;
    for (const button of form().querySelectorAll("button")) button.ariaDisabled = form().ariaBusy;
  }

  async function send(address, body) {
    if (isSending) return;
    save();
    lock(true);
    const overdue = setTimeout(() => say("The server has not answered yet. A reload keeps what is typed here."), PATIENCE_MS);
    await exchange(address, body).catch(() => refuse("the server doesn't answer, or the file has changed since you chose it"));
    clearTimeout(overdue);
    lock(false);
  }

  // It comes back with its file in the box and its other texts below, and nothing is tuned.
  function redraw() {
    const body = contents(null);
    body.set("instead", "");
    send("/submit", body);
  }

  document.addEventListener("submit", (event) => {
    if (event.target !== form()) return;
    event.preventDefault();
    send(form().action, contents(event.submitter));
  });

  document.addEventListener("change", ({ target }) => (target.files?.length ? redraw() : save()));

  document.addEventListener("input", ({ target }) => {
    // Browsers limit how often the history may be written.
    saving ??= setTimeout(save, 400);
    if (target.name !== "script") return;
    // One that never reached the box must not be tuned in the place of what is typed now.
    form().elements.file.value = "";
    const most = Number(target.dataset.mostBytes);
    target.setCustomValidity(new Blob([target.value]).size > most ? `The script is larger than the limit of ${most / 1024 ** 2} MiB.` : "");
  });

  for (const [name, value] of Object.entries(history.state?.typed ?? {})) fill(name, value);
  if (form().querySelector("textarea[hidden]")) redraw();
  pointAtTheLine();
})();
