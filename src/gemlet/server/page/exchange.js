// Runs a turn: a message to the model, a question about documents, a scan or an extraction.
import { events, request } from "./api.js";
import { arrived, documentEvents, modelOf, unlessAborted } from "./attachments.js";
import { newId } from "./conversation.js";
import { t } from "./language.js";

const SAVE_MILLISECONDS = 1000; // between writes of a reply that is still growing
const TITLE_LETTERS = 60;
const HISTORY_TURNS = 8; // the server shows a question about documents no more of them

export const answered = (turn) => Boolean(turn.text?.trim() || turn.findings?.length || turn.records?.length || turn.scan);

// Sends what is in the box, with the images that wait there.
export function sendDraft(conversation) {
  return start(conversation, () => {
    const { images, fields } = conversation;
    if (!fields.draft.trim() && !images.length) return null;
    const task = message(conversation, fields.draft.trim(), images.map(({ name, url }) => ({ name, url })));
    const undo = { fields: { draft: fields.draft, title: fields.title }, attachments: images };
    conversation.change({ fields: { draft: "" }, removed: images.map(({ id }) => id) });
    // A message that is refused returns to the box, unless the user has begun another there.
    return { task, undo: () => !conversation.fields.draft && undo };
  });
}

// Runs a scan or an extraction. `options` go to its route.
export const review = (conversation, kind, question, options) => start(conversation, () => ({ task: { kind, question, options } }));

// Runs a turn again, perhaps with another question, in place of it and of all that follow it.
export function redo(conversation, turn, question = turn.question) {
  return start(conversation, () => {
    const replaced = conversation.turns.filter(({ id }) => id >= turn.id);
    const task = turn.options ? { kind: turn.kind, question, options: turn.options } : message(conversation, question, turn.images);
    if (turn.options && !conversation.sources.length) throw new Error(t("Add a document first."));
    // The same prompt would be cut off at the same place.
    if (turn.kind === "chat" && turn.cut) task.crowded = turn;
    conversation.change({ removed: replaced.map(({ id }) => id) });
    const draft = question === turn.question ? "" : question;
    return { task, undo: () => ({ turns: replaced, fields: { draft: conversation.fields.draft || draft } }) };
  });
}

export function stop(conversation) {
  if (!conversation.running && !conversation.transfers.size) return;
  for (const work of [conversation.running, conversation.reading, ...conversation.transfers.values()]) work?.controller.abort();
}

function message(conversation, question, images) {
  if (!conversation.sources.length) return { kind: "chat", question, images };
  if (images.length) throw new Error(t("A message can be about images or about documents: remove one kind."));
  return { kind: "ask", question, images };
}

// `prepare` is called once the files have arrived. Its `undo` gives the change that takes a refused turn back.
async function start(conversation, prepare) {
  if (conversation.running) return;
  const running = (conversation.running = { controller: new AbortController(), turn: null });
  const { signal } = running.controller;
  conversation.problems = [];
  conversation.changed();
  try {
    const prepared = (await arrived(conversation, signal)) && prepare();
    if (prepared) await run(conversation, prepared, signal);
  } catch (error) {
    if (!signal.aborted) conversation.report(error.message);
  }
  conversation.running = null;
  conversation.changed();
}

async function run(conversation, { task: { crowded, ...task }, undo }, signal) {
  const sources = conversation.sources.map(({ id, kind, name }) => ({ id, kind, name }));
  const turn = { id: newId(), ...task, sources, model: modelOf(conversation), text: "", reasoning: "", state: "unfinished" };
  if (conversation.private) turn.private = true;
  const topic = turn.private ? (sources[0]?.name ?? "") : turn.question.split("\n")[0];
  const fields = { updated: Date.now(), title: conversation.fields.title || [...topic].slice(0, TITLE_LETTERS).join("") };
  conversation.running.turn = turn;
  conversation.change({ fields, turns: [turn] });
  navigator.storage?.persist(); // or the browser may clear the store when its disk is short of room
  let saved = Date.now();
  try {
    const source = turn.kind === "chat" ? chat(conversation, turn, crowded, signal) : aboutDocuments(conversation, turn, signal);
    for await (const event of source) {
      take(turn, event);
      conversation.changed();
      if (Date.now() - saved < SAVE_MILLISECONDS) continue;
      conversation.change({ turns: [turn] });
      saved = Date.now();
    }
    turn.state = "done";
  } catch (error) {
    Object.assign(turn, signal.aborted ? { state: "stopped" } : { state: "failed", problem: error.message });
  }
  const back = turn.state === "failed" && !answered(turn) && undo?.();
  if (!back) return conversation.change({ turns: [turn] });
  conversation.change({ ...back, removed: [turn.id] });
  conversation.report(turn.problem);
}

function take(turn, { choices, usage, timings, text, result, finding, scan, record, unread }) {
  const { delta, finish_reason } = choices?.[0] ?? {};
  turn.text += delta?.content ?? text ?? "";
  turn.reasoning += delta?.reasoning_content ?? result?.reasoning ?? "";
  if (finish_reason === "length" || result?.cut) turn.cut = true;
  if (usage) turn.usage = usage;
  if (timings) turn.timings = timings;
  if (finding) (turn.findings ??= []).push(finding);
  if (scan) turn.scan = scan;
  if (record) (turn.records ??= []).push(record);
  if (unread) (turn.unread ??= []).push(...unread);
  if (result) {
    // If all passages were read, they would be another copy of the documents in every turn.
    const all = result.coverage.passages === result.coverage.total_passages;
    turn.result = { ...result, reasoning: "", passages: all ? [] : result.passages };
  }
}

async function* aboutDocuments(conversation, turn, signal) {
  // A question asked beside the reading ahead would read the same text again. A scan or an extraction has no use for it.
  if (turn.options) conversation.reading?.controller.abort();
  await unlessAborted(conversation.reading?.finished, signal);
  conversation.progress = null;
  // The answers from a document that has been removed must not be read either.
  const attached = new Set(turn.sources.map(({ id }) => id));
  const history = conversation.turns
    .filter(({ id, result, sources }) => id < turn.id && result && sources.every(({ id }) => attached.has(id)))
    .slice(-HISTORY_TURNS)
    .map(({ question, text }) => ({ question, answer: text }));
  yield* documentEvents(conversation, turn.kind, turn.options ?? { question: turn.question, history }, signal);
}

// While the context is too small, the older half of what is left is left out. `turn.leftOut` counts the turns before
// the first that is sent. Later turns start at the same one, so that their prompts are found in the prefix store.
async function* chat(conversation, turn, crowded, signal) {
  const { system, thinking } = conversation.fields;
  const earlier = conversation.turns.filter(({ id }) => id < turn.id);
  const halve = () => (turn.leftOut += Math.ceil((earlier.length - turn.leftOut) / 2));
  const before = crowded ?? earlier.findLast(({ kind }) => kind === "chat");
  turn.leftOut = before?.model === turn.model ? Math.min(before.leftOut ?? 0, earlier.length) : 0;
  if (crowded) halve();
  for (;;) {
    const messages = messagesOf([...earlier.slice(turn.leftOut), turn]);
    if (system) messages.unshift({ role: "system", content: system });
    const body = { model: turn.model, messages, stream: true, stream_options: { include_usage: true } };
    if (thinking) body.reasoning_effort = "medium";
    try {
      return yield* events(await request("v1/chat/completions", { body, signal }));
    } catch (error) {
      const tooMuch = error.code === "context_length_exceeded" || error.status === 413;
      if (!tooMuch || turn.leftOut === earlier.length) throw error;
      halve();
    }
  }
}

// Gemma's templates need the roles to alternate, so a message that was stopped before any reply joins the next.
function messagesOf(turns) {
  const messages = [];
  let waiting = [];
  for (const turn of turns) {
    if (turn.options || (turn.state === "failed" && !answered(turn))) continue;
    waiting.push(turn);
    if (!answered(turn) && turn !== turns.at(-1)) continue;
    const text = waiting.map(({ question }) => question).filter(Boolean).join("\n\n");
    const parts = waiting.flatMap(({ images }) => images).map(({ url }) => ({ type: "image_url", image_url: { url } }));
    messages.push({ role: "user", content: parts.length ? [...parts, { type: "text", text }] : text });
    if (answered(turn)) messages.push({ role: "assistant", content: turn.text });
    waiting = [];
  }
  return messages;
}
