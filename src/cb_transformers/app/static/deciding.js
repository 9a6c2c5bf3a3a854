// Explaining one input, and moving its concepts. A change is recorded here as it is made, and belongs to `trial`.
// Every request replaces the one before, whose answer is then never shown.
import { byId, element, request, setState } from "./common.js";

const [subject, picker, slider, number] = ["subject", "concept", "slider", "number"].map(byId);
const takesFiles = subject.type === "file";
const MOST_MEGABYTES = 50;
let trial = null;
let latest = new AbortController();

async function ask(path, body, doing) {
  latest.abort();
  const { signal } = (latest = new AbortController());
  setState(doing, "busy");
  try {
    const reply = await (await request(path, body, signal)).json();
    if (signal.aborted) return null;
    byId("answer").innerHTML = reply.answer;
    setState("");
    return reply;
  } catch (error) {
    if (!signal.aborted) forget(error.message);
    return null;
  }
}

export function forget(problem = "") {
  latest.abort();
  trial = null;
  byId("moving").hidden = true;
  for (const id of ["answer", "trial-marks"]) byId(id).replaceChildren();
  setState(problem, problem && "problem");
}

export async function explain() {
  forget();
  const file = subject.files?.[0];
  if (takesFiles && !file) return forget("Choose an image first.");
  if (file?.size > MOST_MEGABYTES * 2 ** 20) return forget(`${file.name} is larger than ${MOST_MEGABYTES} MB.`);
  const sent = file ? [`image?${new URLSearchParams({ name: file.name })}`, file] : ["text", { text: subject.value }];
  await read(...sent);
}

export async function explainImageRow(row) {
  forget();
  subject.value = "";
  await read("example", { row });
}

async function read(path, body) {
  const reply = await ask(path, body, "Reading…");
  if (!reply?.concepts.length) return;
  trial = { key: reply.trial, concepts: new Map(reply.concepts.map((each) => [each.index, each])), changes: new Map() };
  picker.replaceChildren(...reply.concepts.map((each) => new Option(each.name, each.index)));
  picker.value = reply.first;
  byId("trial-marks").innerHTML = reply.marks ?? "";
  byId("moving").hidden = false;
  showControls();
}

const rounded = (value) => Number(value.toFixed(2));
const valueOf = (index) => trial.changes.get(index) ?? rounded(trial.concepts.get(index).read);

function showControls() {
  const index = Number(picker.value);
  const { leaning, read } = trial.concepts.get(index);
  byId("leaning").textContent = `It ${leaning}. The model read it as ${rounded(read)}.`;
  slider.value = valueOf(index);
  if (number.valueAsNumber !== valueOf(index)) number.value = valueOf(index);
  byId("range").textContent = "";
  byId("reset").disabled = !trial.changes.has(index);
  byId("moved").replaceChildren(...[...trial.changes].map(movedLine));
}

function movedLine([index, value]) {
  const { name, read } = trial.concepts.get(index);
  const words = element("span", { className: "grow" }, `${name} (${rounded(read)} → ${value})`);
  const undo = element("button", { ariaLabel: `Undo ${name}`, onclick: () => change(index) }, "Undo");
  return element("li", { className: "line" }, words, undo);
}

/** Without a `value`, the concept is again as the model read it. */
function change(index, value) {
  if (value === undefined) trial.changes.delete(index);
  else trial.changes.set(index, value);
  showControls();
  ask("move", { trial: trial.key, changes: Object.fromEntries(trial.changes) }, "Deciding…");
}

function checkNumber() {
  const isValid = number.value !== "" && number.checkValidity();
  if (!isValid) {
    const stays = valueOf(Number(picker.value));
    byId("range").textContent = `Enter a number from 0 to ${number.max}. It stays at ${stays}.`;
  }
  return isValid;
}

function restoreNumber() {
  if (trial && !checkNumber()) number.value = valueOf(Number(picker.value));
}

function takeFiles(event, files) {
  if (!files.length) return;
  event.preventDefault();
  subject.files = files;
  explain();
}

byId("input").onsubmit = (event) => {
  event.preventDefault();
  explain();
};
subject.oninput = takesFiles ? explain : () => forget();
subject.onkeydown = (event) => void (event.key === "Enter" && (event.ctrlKey || event.metaKey) && explain());
picker.onchange = showControls;
slider.oninput = () => change(Number(picker.value), slider.valueAsNumber);
number.oninput = () => checkNumber() && change(Number(picker.value), number.valueAsNumber);
number.onchange = number.onblur = restoreNumber;
byId("reset").onclick = () => change(Number(picker.value));
if (takesFiles) {
  document.onpaste = (event) => takeFiles(event, event.clipboardData.files);
  document.ondrop = (event) => takeFiles(event, event.dataTransfer.files);
  document.ondragover = (event) => event.preventDefault();
}
