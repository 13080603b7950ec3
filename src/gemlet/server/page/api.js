// Requests to the server. Paths are relative, so the page also works behind a proxy that adds a prefix.
import { askForKey, storedKey } from "./key.js";

export async function request(path, { body, method = body ? "POST" : "GET", signal } = {}) {
  for (;;) {
    const headers = { "Content-Type": "application/json" };
    if (storedKey()) headers.Authorization = `Bearer ${storedKey()}`;
    const options = { method, headers, signal, body: JSON.stringify(body), keepalive: method === "DELETE" };
    const response = await fetch(path, options).catch((error) => {
      throw signal?.aborted ? error : new Error("The server cannot be reached.");
    });
    if (response.ok) return response;
    if (response.status === 401 && (await askForKey())) continue;
    const refusal = await response.json().catch(() => null);
    const message = refusal?.error?.message ?? `The server answered ${response.status}.`;
    throw Object.assign(new Error(message), { status: response.status });
  }
}

// The JSON of each server-sent event. Comments are keep-alives.
export async function* events(path, body, signal) {
  const response = await request(path, { body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partial = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection closed before the reply ended.");
    const lines = (partial + value).split("\n");
    partial = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}
