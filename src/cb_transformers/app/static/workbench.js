// The workbench: its pages, which the server renders, and the bar that follows the server's status.
import { byId, request } from "./common.js";
import { explain, explainImageRow, forget } from "./deciding.js";

const view = byId("view");
const POLL_MILLISECONDS = 1000;
let loading = new AbortController();
let posts = Promise.resolve();
let status = null;
let shownRows = 0;

const pageName = () => location.hash.slice(1).split("?")[0] || "try";
const report = (error) => void (byId("problem").textContent = error.message);

async function showPage() {
  loading.abort();
  const { signal } = (loading = new AbortController());
  const isTrying = pageName() === "try";
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#${pageName()}` ? "page" : null;
  shownRows = status.done;
  view.ariaBusy = true;
  try {
    const path = isTrying ? "examples" : location.hash.slice(1);
    const html = await (await request(`view/${path.replaceAll("/", "")}`, undefined, signal)).text();
    (isTrying ? byId("examples") : view).innerHTML = html;
    [byId("try").hidden, view.hidden, view.ariaBusy] = [!isTrying, isTrying, false];
  } catch (error) {
    if (!signal.aborted) report(error);
  }
}

async function showStatus() {
  const now = await (await request("status")).json();
  const before = status;
  status = now;
  byId("named").textContent = now.named;
  byId("concept-count").textContent = now.concepts;
  for (const each of document.querySelectorAll("[data-count]")) {
    each.textContent = now.counts[each.dataset.count].toLocaleString("en");
  }
  byId("pending").textContent = now.run ? `${now.run.step}…` : now.pending || (now.news ? "" : "No marks to learn.");
  Object.assign(byId("news"), { textContent: now.news, className: now.failed ? "problem" : "quiet" });
  byId("progress").hidden = byId("cancel").hidden = !now.run;
  if (now.run?.percent == null) byId("progress").removeAttribute("value");
  else byId("progress").value = now.run.percent;
  Object.assign(byId("retrain"), { hidden: Boolean(now.run), disabled: !now.pending });

  const hasGrown = now.done >= Math.min(2 * shownRows, now.total) && now.done > shownRows;
  const isInUse = view.contains(document.activeElement) || view.querySelector(".panel:hover, details[open]");
  if (before && before.version !== now.version) {
    forget();
    if (pageName() === "changes") showPage();
    else location.hash = "changes";
  } else if (!before || (hasGrown && pageName() !== "try" && !isInUse)) showPage();
}

/** In the order in which they were made, so that the last click on a mark is the one that stands. */
function post(path, body, then) {
  posts = posts.then(async () => {
    byId("problem").textContent = "";
    await request(path, typeof body === "function" ? body() : body);
    await then?.();
    await showStatus();
  }).catch(report);
}

function mark(group, button) {
  const value = () => (button.ariaPressed === "true" ? null : JSON.parse(button.value));
  post("mark", () => ({ ...JSON.parse(group.dataset.mark), value: value() }), () => {
    const isSet = value() !== null;
    for (const each of group.children) each.ariaPressed = isSet && each === button;
  });
}

async function tryRow(row) {
  const isImage = byId("subject").type === "file";
  if (!isImage) byId("subject").value = (await (await request(`row?row=${row}`)).json()).text;
  if (pageName() !== "try") location.hash = "try";
  await (isImage ? explainImageRow(Number(row)) : explain());
  byId("answer").scrollIntoView({ block: "nearest" });
}

document.addEventListener("click", ({ target }) => {
  const button = target.closest("button");
  if (button?.parentElement.dataset.mark) mark(button.parentElement, button);
  if (button?.dataset.try) tryRow(button.dataset.try).catch(report);
});
view.addEventListener("focusin", ({ target }) => {
  if (target.dataset.missed && target.length === 1) target.append(byId("choices").content.cloneNode(true));
});
view.addEventListener("click", ({ target }) => {
  const picker = target.closest("[data-add]")?.parentElement.querySelector("select");
  if (!picker?.value) return picker?.focus();
  post("mark", { ...JSON.parse(picker.dataset.missed), concept: JSON.parse(picker.value), value: true }, showPage);
});
view.addEventListener("submit", (event) => {
  event.preventDefault();
  const form = event.target;
  const body = { ...JSON.parse(form.dataset.body), ...Object.fromEntries(new FormData(form)) };
  const path = event.submitter?.dataset.post ?? form.dataset.post;
  post(path, body, path === "save" ? null : showPage);
});
byId("retrain").onclick = () => post("retrain", {});
byId("cancel").onclick = () => post("cancel", {});
window.onhashchange = () => showPage().then(() => scrollTo(0, 0));

for (let wasLost = false; ; await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS))) {
  try {
    await showStatus();
    if (wasLost) byId("problem").textContent = "";
    wasLost = false;
  } catch (error) {
    report(error);
    wasLost = true;
  }
}
