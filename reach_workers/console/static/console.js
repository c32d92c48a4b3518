// Keeps the parts of a page that are marked `data-live` up to date, and sends the forms that are marked
// `data-in-place` without leaving the page. Every page also works without it.
const EVERY_MS = 3000, OFTEN_MS = 600, PATIENCE_MS = 15000, SETTLE_MS = 1000;
const GUARDED = "button[value=approve], button[value=resume]";
const toggle = document.getElementById("live-switch");
const rendered = new WeakMap([...document.querySelectorAll("[data-live]")].map((each) => [each, each.innerHTML]));
let paused = false, pressing = false, settling, sent = 0, uploads = Promise.resolve();

// ---- Talking to the gateway

// Gives the page that came back, or what went wrong: "signed-out" or "unreachable".
async function load(address, options) {
  try {
    const response = await fetch(address, { signal: AbortSignal.timeout(PATIENCE_MS), ...options });
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    if (response.status === 401 || new URL(response.url).pathname.endsWith("/sign-in")) return { trouble: "signed-out" };
    return response.status >= 500 || !(response.ok || options) ? { trouble: "unreachable" } : { page };
  } catch {
    return { trouble: "unreachable" };
  }
}

function showState(trouble) {
  for (const notice of document.querySelectorAll("[data-trouble]")) notice.hidden = notice.dataset.trouble !== trouble;
  if (!toggle) return;
  toggle.textContent = paused ? "Paused" : trouble ? "Not live" : "Live";
  toggle.dataset.state = paused ? "paused" : trouble ? "stale" : "live";
  toggle.title = paused ? "Resume live updates" : "Pause live updates";
}

// ---- Changing the page

// Approve or Resume may have moved under a finger that is on its way down, so they first wait for a quiet second.
function holdButtons() {
  const mark = (held) => document.querySelectorAll(GUARDED).forEach((each) => (each.ariaDisabled = held));
  clearTimeout(settling);
  mark("true");
  settling = setTimeout(mark, SETTLE_MS, null);
}

function replace(region, fresh, keepTyped) {
  const before = new Map([...region.querySelectorAll("[id]")].map((each) => [each.id, each]));
  const focused = region.contains(document.activeElement) && document.activeElement;
  const focusedCard = focused && focused.closest(".confirm");
  rendered.set(region, fresh.innerHTML);
  region.replaceChildren(...fresh.childNodes);
  for (const field of keepTyped ? region.querySelectorAll("input[id], textarea[id]") : []) {
    if (before.has(field.id)) field.replaceWith(before.get(field.id));
  }
  if (focused) (document.getElementById(focused.id) ?? document.getElementById(focusedCard?.id))?.focus({ preventScroll: true });
  [...region.querySelectorAll("[data-news]")].find((each) => !before.has(each.id))?.scrollIntoView({ block: "nearest" });
  if (region.matches(".confirm") || region.querySelector(GUARDED)) holdButtons();
}

function adopt(region, fresh) {
  const selection = getSelection();
  if (!fresh || pressing || (!selection.isCollapsed && region.contains(selection.anchorNode))) return;
  if (!("live" in fresh.dataset)) delete region.dataset.live;
  if (fresh.innerHTML !== rendered.get(region)) replace(region, fresh, true);
}

async function follow(selector, ms, wanted) {
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, ms));
    const regions = [...document.querySelectorAll(selector)], sentBefore = sent;
    if (!regions.length || document.hidden || !wanted()) continue;
    const { page, trouble } = await load(regions[0].dataset.live || location.href);
    if (sent !== sentBefore) continue; // this page may be older than a form's answer
    if (page) regions.forEach((region) => adopt(region, page.getElementById(region.id)));
    showState(trouble);
  }
}

// The form names the regions that its answer replaces. If the answer is some other page, the browser goes there.
async function sendInPlace(form, button) {
  const names = form.dataset.inPlace.split(" "), body = new URLSearchParams(new FormData(form, button));
  form.ariaBusy = "true";
  const { page, trouble } = await load(form.getAttribute("action"), { method: "POST", body });
  form.ariaBusy = null;
  sent += 1;
  showState(trouble);
  if (!page) return;
  if (!page.getElementById(names[0])) {
    delete form.dataset.inPlace;
    return form.requestSubmit(button);
  }
  for (const name of names) replace(document.getElementById(name), page.getElementById(name), false);
  document.getElementById(names[0]).scrollIntoView({ block: "nearest" });
}

// Stores a picker's files, and writes their handles into the field that it names.
async function upload(picker) {
  const field = document.getElementById(picker.dataset.for), note = document.getElementById(`${field.id}-upload`);
  const say = (text, style = "muted") => Object.assign(note, { textContent: text, className: `small ${style}` });
  const { form_token, as } = Object.fromEntries(new FormData(picker.form)), handles = [];
  field.value = "";
  for (const file of [...picker.files]) {
    say(`Uploading ${file.name}…`);
    const headers = { "Reach-Form": new URLSearchParams({ form_token, as, name: file.name }) };
    const { page, trouble } = await load(picker.dataset.upload, { method: "PUT", headers, body: file, signal: null });
    const refusal = page?.querySelector("[role=alert]");
    showState(trouble);
    if (!page || refusal) {
      picker.value = "";
      return say(`${file.name} was not uploaded. ${refusal?.textContent ?? "Choose it again."}`, "notice bad");
    }
    handles.push(page.body.textContent);
  }
  if (handles.length) field.value = picker.multiple ? JSON.stringify(handles) : handles[0];
  say(handles.length ? "Uploaded." : "");
}

// ---- What the person does

document.addEventListener("submit", (event) => {
  const form = event.target, button = event.submitter;
  const refused = form.ariaBusy || button?.ariaDisabled;
  if (refused || "inPlace" in form.dataset) event.preventDefault();
  if (button?.matches(GUARDED)) holdButtons();
  if (!refused && "inPlace" in form.dataset) sendInPlace(form, button);
});

// Unlike `maxlength`, this does not cut what is pasted.
document.addEventListener("input", ({ target: field }) => {
  if (!field.dataset.most) return;
  const [length, most] = [[...field.value].length, Number(field.dataset.most)];
  const excess = `This has ${length.toLocaleString("en")} characters, and may have ${most.toLocaleString("en")}.`;
  field.setCustomValidity(length > most ? excess : "");
});

// A file belongs to one agent and user, so it is stored again when they change.
document.addEventListener("change", ({ target }) => {
  for (const picker of document.querySelectorAll("[data-upload]")) {
    if (target.id === picker.dataset.for) picker.value = ""; // a typed handle replaces the file
    if (target !== picker && !(target.name === "as" && picker.files.length)) continue;
    picker.setCustomValidity("Wait until this has been uploaded.");
    const own = (picker.latest = uploads = uploads.then(() => upload(picker)));
    own.then(() => picker.latest === own && picker.setCustomValidity(""));
  }
});

document.addEventListener("click", ({ target }) => {
  if (!target.matches("[data-select-all]")) return;
  const boxes = [...target.form.querySelectorAll("[type=checkbox]")], all = boxes.every((each) => each.checked);
  boxes.forEach((each) => (each.checked = !all));
});

document.addEventListener("keydown", (event) => {
  const field = event.target, search = document.getElementById("q");
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing && field.matches("[data-enter-sends]")) {
    event.preventDefault();
    field.form.requestSubmit();
  } else if (event.key === "/" && search && !field.matches("input, textarea, select")) {
    event.preventDefault();
    search.select();
  }
});

// Replacing a link between the press and the release would swallow the click.
document.addEventListener("pointerdown", (event) => (pressing = event.button === 0));
for (const name of ["pointerup", "pointercancel", "blur"]) addEventListener(name, () => (pressing = false));

// ---- At the start

if (toggle) {
  toggle.hidden = false;
  toggle.addEventListener("click", () => {
    paused = !paused;
    showState();
  });
  showState();
}
// A reload then reads the page, and does not offer to send its form again.
if (document.querySelector("[data-reloads]")) history.replaceState(null, "", location.href);
// Going to an address's fragment takes the focus, so this waits. On a phone, the keyboard would cover the chat.
addEventListener("load", () => {
  if (!matchMedia("(pointer: coarse)").matches) document.querySelector(".composer textarea")?.focus({ preventScroll: true });
});
holdButtons();

follow("[data-live]:not([data-often])", EVERY_MS, () => !paused);
follow("[data-live][data-often]", OFTEN_MS, () => true);
