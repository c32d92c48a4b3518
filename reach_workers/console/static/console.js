// Keeps the parts of a page that are marked `data-live` up to date. Every page also works without it.
const EVERY_MS = 3000, OFTEN_MS = 600, PATIENCE_MS = 15000;
const toggle = document.getElementById("live-switch");
const rendered = new WeakMap();
let paused = false, pressing = false;

async function load(address) {
  const response = await fetch(address, { signal: AbortSignal.timeout(PATIENCE_MS) });
  if (!response.ok) throw new Error("Cannot update");
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (response.redirected) throw new Error("Signed out");
  return page;
}

function inUse(region) {
  const selection = getSelection();
  return pressing || (!selection.isCollapsed && region.contains(selection.anchorNode));
}

function adopt(region, fresh) {
  if (!fresh || inUse(region)) return;
  if (!("live" in fresh.dataset)) delete region.dataset.live;
  if (fresh.innerHTML === (rendered.get(region) ?? region.innerHTML)) return;
  rendered.set(region, fresh.innerHTML);
  const focused = region.contains(document.activeElement) && document.activeElement.id;
  region.replaceChildren(...fresh.childNodes);
  if (focused) document.getElementById(focused)?.focus({ preventScroll: true });
  if (region.closest(".talk")) document.querySelector(".composer").scrollIntoView({ block: "nearest" });
}

function showState(trouble) {
  if (!toggle) return;
  toggle.textContent = paused ? "Paused" : trouble ?? "Live";
  toggle.dataset.state = paused ? "paused" : trouble ? "stale" : "live";
  toggle.title = paused ? "Resume live updates" : "Pause live updates";
}

async function follow(selector, ms, wanted) {
  await new Promise((resolve) => setTimeout(resolve, ms));
  const regions = [...document.querySelectorAll(selector)];
  if (!regions.length) return;
  if (!document.hidden && wanted()) {
    try {
      const page = await load(regions[0].dataset.live || location.href);
      regions.forEach((region) => adopt(region, page.getElementById(region.id)));
      showState();
    } catch (error) {
      showState(error.message === "Signed out" ? error.message : "Cannot update");
    }
  }
  follow(selector, ms, wanted);
}

// A confirmation card is decided where it stands. If that fails, the ordinary page says why.
document.addEventListener("submit", async (event) => {
  const form = event.target;
  if (!("inPlace" in form.dataset)) return;
  event.preventDefault();
  const body = new URLSearchParams(new FormData(form, event.submitter));
  form.inert = true;
  const response = await fetch(form.action, { method: "POST", body }).catch(() => null);
  if (!response?.ok || response.redirected) location.assign(form.action);
  document.querySelector(".composer textarea")?.focus();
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

if (toggle) {
  toggle.hidden = false;
  toggle.addEventListener("click", () => {
    paused = !paused;
    showState();
  });
  showState();
}
// A reload then reads the conversation, and does not offer to send its last message again.
if (document.querySelector(".talk")) history.replaceState(null, "", location.href);

follow("[data-live]:not([data-often])", EVERY_MS, () => !paused);
follow("[data-live][data-often]", OFTEN_MS, () => true);
