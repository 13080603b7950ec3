// The sentences about a turn that the screen, the clipboard and an export have in common.
import { fromServer, t } from "./language.js";

export const WEAK_SUPPORT = 0.7; // an answer with less than 0.5 is not given at all

export function place({ file, page, location }) {
  const rest = (location ?? "").split(", ").filter((part) => part !== `page ${page}`);
  return [file, page && t("page {page}", { page: String(page) }), ...rest.map(fromServer)].filter(Boolean).join(", ");
}

export const oneLine = (text) => text.replaceAll("\t", " | ").replace(/\s*\n\s*/g, " ");

export const answerOf = (turn) => (turn.result?.found === false ? t("Not in these documents.") : turn.text);

export function coverageNote({ passages, total_passages, tokens, unread }) {
  if (!passages) return t("The search found no evidence, so nothing was read for an answer");
  if (passages < total_passages) return t("Read {passages} of {total_passages} passages", { passages, total_passages });
  return unread.length ? t("Read what could be read: {tokens} tokens", { tokens }) : t("Read everything: {tokens} tokens", { tokens });
}

export function supportNote(support) {
  const score = support.toFixed(2);
  return support < WEAK_SUPPORT ? t("Weak support ({score}): check the source", { score }) : t("Support {score}", { score });
}

export const unreadNotes = (unread) => unread.map((note) => t("Not read: {note}", { note: fromServer(note) }));

// All that a reader must know before relying on a turn.
export function cautions(turn) {
  const { result, scan, leftOut } = turn;
  const notes = [];
  if (leftOut === 1) notes.push(t("The model's context is full, so it did not see your first message or the reply to it."));
  if (leftOut > 1) notes.push(t("The model's context is full, so it did not see your first {leftOut} messages or the replies to them.", turn));
  if (turn.cut) notes.push(turn.kind === "chat" ? t("Cut off at the length limit. Regenerate leaves out older messages to make room.") : t("Cut off at the length limit."));
  if (turn.options && turn.state !== "done") notes.push(t("This did not finish, so more may be in the documents."));
  if (result?.found && result.check.length) notes.push(t("Left out, since no quote supports it: {claims}", { claims: result.check.join("; ") }));
  for (const reference of result?.references ?? []) {
    if (reference.verdict === "missing") notes.push(t("{cited} is not in these documents.", reference));
    if (reference.verdict === "mismatch") notes.push(t("{cited} does not say what the model cited it for.", reference));
    if (reference.fits) notes.push(t("{cited} fits better.", reference.fits));
  }
  return [...notes, ...unreadNotes((result ?? scan)?.coverage.unread ?? turn.unread ?? [])];
}

export function progressNote({ transfers, progress }) {
  if (transfers.size) return t("Opening files…");
  if (!progress) return "";
  const doing = {
    indexing: t("Indexing files"),
    embedding: t("Indexing"),
    calibration: t("Calibrating, once for each model"),
    evidence: t("Weighing the evidence"),
    scan: t("Scanning"),
    extract: t("Extracting"),
  }[progress.stage] ?? t("Reading");
  // How many sentences are still to be weighed is not known.
  if (progress.stage === "evidence" || !progress.total) return `${doing}…`;
  return `${doing} ${Math.floor((100 * progress.done) / progress.total)}%`;
}

// Those of a field's value or of its items, and then those of other values that the document gives for it.
export function citationsOf(field) {
  const own = (field.items.length ? field.items : [field]).map(({ citation }) => citation);
  const rivals = field.conflicts.map(({ citation, value }) => citation && { ...citation, remark: t("Conflicting: {value}", { value: valueText(value) }) });
  return [...own, ...rivals].filter(Boolean);
}

export const filesOf = ({ file, files }) => (files?.length ? files.join(", ") : file);

export function valueText(value) {
  if (value === null) return "";
  if (Array.isArray(value)) return value.map(valueText).join("; ");
  return typeof value === "object" ? JSON.stringify(value) : String(value);
}

export function quoteWithPlace(citation) {
  const remark = citation.remark ? ` (${citation.remark})` : "";
  return `“${oneLine(citation.quote)}” — ${place(citation)}${remark}`;
}

export function withSources(turn) {
  const citations = (turn.result?.citations ?? []).map(quoteWithPlace);
  return [answerOf(turn), turn.result?.working, ...citations, ...cautions(turn)].filter(Boolean).join("\n\n");
}
