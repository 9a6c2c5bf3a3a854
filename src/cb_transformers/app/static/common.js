export const byId = (id) => document.getElementById(id);

/** Throws the server's own message if it refuses. A `body` that is no file is sent as JSON. */
export async function request(path, body, signal) {
  const asJson = { body: JSON.stringify(body), headers: { "Content-Type": "application/json" } };
  const sent = body === undefined ? {} : { method: "POST", ...(body instanceof Blob ? { body } : asJson) };
  const response = await fetch(path, { ...sent, signal }).catch(() => {
    throw new Error("The app does not answer. Is it still running?");
  });
  if (!response.ok) throw new Error(await response.text());
  return response;
}

export function setState(text, kind = "") {
  Object.assign(byId("state"), { textContent: text, className: `state ${kind}` });
  byId("answer").ariaBusy = kind === "busy";
  byId("hint").hidden = Boolean(text) || byId("answer").hasChildNodes();
}

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}
