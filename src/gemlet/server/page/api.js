// Requests to the server. Paths are relative, so the page also works behind a proxy that adds a prefix.
import { askForKey, storedKey } from "./key.js";
import { fromServer, t } from "./language.js";

// What `connect` has learnt: `models`, `libraries`, `most_file_bytes` and the name of this key's `store`.
export const server = {};

export async function connect() {
  // In turn, or a late refusal of the second would ask again for the key that has just been given.
  const setup = await json("documents/setup");
  const { data } = await json("v1/models");
  Object.assign(server, setup, { models: data.filter(({ task }) => task !== "embedding").map(({ id }) => id) });
}

export async function request(path, { body, method = body ? "POST" : "GET", signal } = {}) {
  for (;;) {
    const headers = { "Content-Type": "application/json" };
    if (storedKey()) headers.Authorization = `Bearer ${storedKey()}`;
    const options = { method, headers, signal, body: JSON.stringify(body), keepalive: method === "DELETE" };
    const response = await fetch(path, options).catch((error) => {
      throw signal?.aborted ? error : new Error(t("The server cannot be reached."));
    });
    if (response.ok) return response;
    if (response.status !== 401) {
      const refusal = await response.json().catch(() => null);
      throw failure(refusal?.error ?? {}, response.status);
    }
    await askForKey();
    if (!server.store) continue;
    // Another key has other conversations, so the page starts again once the caller has given up.
    setTimeout(() => location.reload());
    throw new Error(t("Reload the page to try again."));
  }
}

export const json = async (path, options) => (await request(path, options)).json();

// If this fails, the server still drops what it holds when that has been idle for long enough.
export const release = (path) => request(path, { method: "DELETE" }).catch(() => {});

// The server's messages are written for programmers. These are the ones that a user of the page can meet.
function failure({ message, code, param }, status) {
  if (code === "context_length_exceeded") message = t("This message is too long for the model. Shorten it, or add it as a file.");
  else if (code === "queue_full") message = t("The server is busy. Try again in a moment.");
  else if (code === "body_too_large" || (status === 413 && !message)) message = t("This is more than the server takes at once.");
  return Object.assign(new Error(message ? fromServer(message) : t("The server answered {status}.", { status })), { status, code, param });
}

// The JSON of each server-sent event. Comments are keep-alives.
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partial = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error(t("The connection closed before the reply ended."));
    const lines = (partial + value).split("\n");
    partial = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw failure(event.error);
      yield event;
    }
  }
}
