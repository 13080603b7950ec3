// Images wait for the next message. Documents go to the server at once, and again whenever it has lost them.
import { events, json, release, request, server } from "./api.js";
import { newId } from "./conversation.js";
import { ask, labelled } from "./dialogs.js";
import { el } from "./dom.js";
import { t } from "./language.js";

let adding = Promise.resolve(); // one file at a time, so that each is compared with those before it

export function addFiles(conversation, files) {
  conversation.problems = [];
  for (const file of files) {
    adding = adding.then(() => add(conversation, file)).catch((error) => conversation.report(error.message));
  }
  adding = adding.then(() => readAhead(conversation));
}

async function add(conversation, file) {
  let name = file.name.trim().replace(/\s+/g, " ") || "untitled"; // as the server will give it back
  if (file.size > server.most_file_bytes) {
    const megabytes = Math.floor(server.most_file_bytes / 1e5) / 10;
    throw new Error(t("{name} is too large: this server takes files of up to {megabytes} MB.", { name, megabytes }));
  }
  // A copy, since the file on the disk may change or go.
  const bytes = new Uint8Array(await file.arrayBuffer().catch(() => unreadable(name)));
  const blob = new Blob([bytes], { type: file.type });
  if (file.type.startsWith("image/")) {
    return conversation.change({ attachments: [{ id: newId(), kind: "image", name, url: await dataUrl(blob) }] });
  }
  for (const other of conversation.documents.filter((other) => other.blob.size === blob.size)) {
    const theirs = new Uint8Array(await other.blob.arrayBuffer());
    if (!theirs.every((byte, at) => byte === bytes[at])) continue;
    if (other.name === name) return;
    throw new Error(t("{name} is the same file as {other}, so it was not added.", { name, other: other.name }));
  }
  // Citations name their files, so no two may share a name.
  const [, stem, suffix] = /^(.+?)(\.[^.]*)?$/.exec(name);
  for (let number = 2; conversation.documents.some((other) => other.name === name); number++) {
    name = `${stem} (${number})${suffix ?? ""}`;
  }
  const document = { id: newId(), kind: "document", name, blob };
  conversation.change({ attachments: [document] });
  uploaded(conversation, document).catch(() => {}); // `transfer` has reported it
}

function unreadable(name) {
  throw new Error(t("{name} cannot be read.", { name }));
}

export function addLibrary(conversation, name) {
  conversation.change({ attachments: [{ id: newId(), kind: "library", name }] });
  readAhead(conversation);
}

export function remove(conversation, attachment) {
  releaseUpload(conversation, attachment);
  conversation.secrets.delete(attachment.id);
  conversation.change({ removed: [attachment.id] });
  if (attachment.kind !== "image") readAhead(conversation);
}

// The id of an encrypted file's upload is not stored, so after a reload its password is needed again.
const uploadOf = (conversation, document) => (conversation.secrets.get(document.id) ?? document).upload;

export function releaseUpload(conversation, document) {
  const upload = uploadOf(conversation, document);
  if (upload) release(`documents/${upload}`);
}

// Whether every file that was on its way has arrived.
export async function arrived(conversation, signal) {
  await adding;
  const transfers = [...conversation.transfers.values()].map(({ finished }) => finished);
  const outcomes = await unlessAborted(Promise.allSettled(transfers), signal);
  return outcomes.every(({ status }) => status === "fulfilled");
}

export function unlessAborted(promise, signal) {
  return new Promise((resolve, reject) => {
    signal.throwIfAborted();
    signal.addEventListener("abort", () => reject(signal.reason));
    Promise.resolve(promise).then(resolve, reject);
  });
}

// The id by which the server knows a document, which is sent if it has none or has `lost` that one.
async function uploaded(conversation, document, lost) {
  const { transfers } = conversation;
  const upload = uploadOf(conversation, document);
  if (upload && upload !== lost && !transfers.has(document.id)) return upload;
  if (!transfers.has(document.id)) {
    const controller = new AbortController();
    const finished = transfer(conversation, document, controller.signal).finally(() => {
      transfers.delete(document.id);
      conversation.changed();
    });
    transfers.set(document.id, { controller, finished });
    conversation.changed();
  }
  return transfers.get(document.id).finished;
}

async function transfer(conversation, document, signal) {
  try {
    const { id, warnings } = await sendFile(conversation, document, "documents", signal);
    signal.throwIfAborted();
    (conversation.secrets.get(document.id) ?? document).upload = id;
    document.warnings = warnings;
    conversation.change({ attachments: [document] });
    return id;
  } catch (error) {
    if (signal.aborted) throw error;
    conversation.report(error.message);
    // A file that the server has refused outright is taken away. After any other failure, it is tried again later.
    if (!document.warnings && [400, 413].includes(error.status)) conversation.change({ removed: [document.id] });
    throw Object.assign(error, { reported: true });
  }
}

// Posts a document's file, and asks for its password for as long as the server does.
export async function sendFile(conversation, document, path, signal) {
  const body = { filename: document.name, file_data: await dataUrl(document.blob) };
  for (let password = conversation.secrets.get(document.id)?.password; ; ) {
    try {
      const answer = await json(path, { body: { ...body, password }, signal });
      if (password) {
        conversation.secrets.set(document.id, { ...conversation.secrets.get(document.id), password });
        document.private = true;
      }
      return answer;
    } catch (error) {
      if (!["password_required", "wrong_password"].includes(error.code)) throw error;
      password = await askForPassword(document, Boolean(password));
      if (!password) throw Object.assign(error, { message: t("{name} was not opened, since it needs its password.", document) });
    }
  }
}

async function askForPassword(document, again) {
  const input = el("input", { type: "password", autocomplete: "off", required: true });
  const given = await ask({
    title: t("{name} needs a password", document),
    note: again
      ? t("That password does not open it. Try another.")
      : t("Neither the password nor what you ask about this file is kept after you leave the page."),
    fields: [labelled(t("Password"), input)],
    actions: { given: t("Open") },
  });
  return given && input.value;
}

// Resolves to what `call` does with the ids of the documents. Those that the server has lost are sent again.
export async function withUploads(conversation, documents, signal, call) {
  const lost = new Map();
  for (;;) {
    const sending = documents.map((document) => uploaded(conversation, document, lost.get(document)));
    const ids = await unlessAborted(Promise.all(sending), signal);
    try {
      return await call(ids);
    } catch (error) {
      const document = error.code === "document_not_found" && documents[ids.findIndex((id) => error.param === `documents.${id}`)];
      if (!document) throw error;
      if (lost.has(document)) throw new Error(t("These documents are more than the server can hold together. Remove some."));
      lost.set(document, ids[documents.indexOf(document)]);
    }
  }
}

export const modelOf = ({ fields }) => (server.models.includes(fields.model) ? fields.model : server.models[0]);

// The events of a route under /documents, for all that is attached. Progress goes to the conversation instead.
export async function* documentEvents(conversation, route, more, signal) {
  const { system, thinking } = conversation.fields;
  const body = { model: modelOf(conversation), library: conversation.library?.name, system: system || null, thinking, ...more };
  const post = (documents) => request(`documents/${route}`, { body: { ...body, documents }, signal });
  for await (const event of events(await withUploads(conversation, conversation.documents, signal, post))) {
    conversation.progress = event.progress ?? (event.text ? null : conversation.progress);
    conversation.changed();
    if (!event.progress) yield event;
  }
}

// The model reads the documents while the user types, so that a question finds them in the prefix store.
export function readAhead(conversation) {
  conversation.reading?.controller.abort();
  conversation.reading = null;
  if (conversation.running?.turn) return conversation.changed();
  const reading = (conversation.reading = { controller: new AbortController(), state: "reading" });
  conversation.progress = null;
  reading.finished = read(conversation, reading.controller.signal).then((ready) => {
    reading.state = ready ? "ready" : null;
    conversation.changed();
  });
}

async function read(conversation, signal) {
  try {
    await Promise.allSettled([...conversation.transfers.values()].map(({ finished }) => finished));
    // One that has never arrived waits for a question, and is not sent again behind the back of a user who stopped it.
    if (!conversation.sources.length || conversation.documents.some(({ warnings }) => !warnings)) return false;
    signal.throwIfAborted();
    for await (const _ of documentEvents(conversation, "read", {}, signal));
    return true;
  } catch (error) {
    if (!signal.aborted && !error.reported) conversation.report(error.message);
    return false;
  }
}

function dataUrl(blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(blob);
  });
}
