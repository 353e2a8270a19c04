// Sends the form without leaving the page, so that a proxy's refusal or a dead server loses nothing.
(() => {
  let isSending = false;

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

  function refuse(cause) {
    Object.assign(document.getElementById("cause"), { hidden: false, textContent: `Not submitted: ${cause} The form is as you left it.` });
    scrollTo(0, 0);
  }

  async function send(form, button) {
    const reply = await fetch(form.action, { method: "POST", body: new FormData(form, button) });
    if (reply.redirected && /^\/(jobs|batches)\//.test(new URL(reply.url).pathname)) return location.assign(reply.url);
    const page = new DOMParser().parseFromString(await reply.text(), "text/html");
    if (!page.getElementById("submit")) return refuse(`${page.querySelector(".message")?.textContent ?? `the server answered ${reply.status}`}.`);
    for (const part of ["header.top", "main"]) document.querySelector(part).replaceWith(page.querySelector(part));
    scrollTo(0, 0);
    document.querySelector("[name=token], #script").focus({ preventScroll: true });
    pointAtTheLine();
  }

  document.addEventListener("submit", async (event) => {
    if (event.target.id !== "submit") return;
    event.preventDefault();
    if (isSending) return;
    isSending = true;
    // What is typed meanwhile would be lost with the reply.
    const box = Object.assign(document.getElementById("script"), { readOnly: true });
    event.target.setAttribute("aria-busy", "true");
    await send(event.target, event.submitter).catch(() => refuse("the server doesn't answer, or the file has changed since you chose it."));
    event.target.removeAttribute("aria-busy");
    box.readOnly = isSending = false;
  });

  document.addEventListener("input", ({ target }) => {
    const most = Number(target.dataset.mostBytes);
    if (!most) return;
    const file = target.files ? target.files[0] : new Blob([target.value]);
    // A model may be far too large to send, only to hear this.
    const isModel = /\.onnx$/i.test(file?.name ?? "");
    if (isModel) document.getElementById("onnx").open = true;
    const tooLarge = file?.size > most ? `The script is larger than the limit of ${most / 1024 ** 2} MiB.` : "";
    target.setCustomValidity(isModel ? "An ONNX model is tuned by the command below." : tooLarge);
  });

  pointAtTheLine();
})();
