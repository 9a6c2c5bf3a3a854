// Writing a steered text, which comes as lines of JSON.
import { byId, request, setState } from "./common.js";

let running = null;

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    yield* lines.map((line) => JSON.parse(line));
  }
}

async function write(order, signal) {
  for await (const event of events(await request("write", order, signal))) {
    if (event.error) throw new Error(event.error);
    if (event.waiting) setState("Waiting for another request to finish…", "busy");
    if (event.text) {
      byId("written").append(event.text);
      setState(`Writing… It reads ${event.reading}`, "busy");
    }
    if (event.answer) return void (byId("answer").innerHTML = event.answer);
  }
  throw new Error("The app stopped before the text was finished.");
}

function setRunning(controller) {
  running = controller;
  byId("generate").disabled = Boolean(running);
  byId("stop").disabled = !running;
}

byId("input").onsubmit = async (event) => {
  event.preventDefault();
  const prompt = byId("prompt").value;
  const settings = Object.fromEntries([...new FormData(event.target)].filter(([, value]) => value));
  for (const id of ["written", "answer"]) byId(id).replaceChildren();
  byId("opening").textContent = "chat" in byId("opening").dataset ? `${prompt}\n` : prompt;
  setRunning(new AbortController());
  setState("Starting…", "busy");
  try {
    await write({ prompt, settings, tokens: byId("tokens").valueAsNumber }, running.signal);
    setState("");
  } catch (error) {
    if (running.signal.aborted) setState("Stopped.");
    else setState(error.message, "problem");
  }
  setRunning(null);
};
byId("stop").onclick = () => running.abort();
