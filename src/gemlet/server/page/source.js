// The panel that shows a document beside the conversation: a PDF's own pages, or else its text.
import { json, release } from "./api.js";
import { sendFile, withUploads } from "./attachments.js";
import { openPanel } from "./dialogs.js";
import { byId, el } from "./dom.js";
import { t } from "./language.js";
import { showPages } from "./pages.js";
import { changedNote, indexOf, showText } from "./text.js";
import { place } from "./wording.js";

const [panel, view, toggle] = ["source", "source-view", "source-toggle"].map(byId);
let shown = null; // the file that was opened last
let controller = null; // of what the panel is doing

// A file of the conversation or of its library. What has been fetched about it is kept until another is opened.
class SourceFile {
  #conversation;
  #document;
  #body;
  #passages = null;
  #pdf = null;

  constructor(conversation, source, name) {
    Object.assign(this, { source, name });
    this.#conversation = conversation;
    this.#document = source.kind === "document" ? source : null;
    this.#body = { library: source.name, file: name };
  }

  async passages(signal) {
    const fetched = (body) => json("documents/text", { body, signal });
    this.#passages ??= this.#document
      ? await withUploads(this.#conversation, [this.#document], signal, ([document]) => fetched({ document }))
      : await fetched(this.#body);
    return this.#passages.passages;
  }

  // Its `id` on the server and its number of `pages`. It is sent again if the server has `lost` it.
  async pdf(signal, lost = false) {
    if (this.#pdf && !lost) return this.#pdf;
    const [conversation, document] = [this.#conversation, this.#document];
    if (document?.private) await withUploads(conversation, [document], signal, () => {}); // which asks for its password
    this.#pdf = await (document ? sendFile(conversation, document, "documents/pdfs", signal) : json("documents/pdfs", { body: this.#body, signal }));
    return this.#pdf;
  }

  // A library's file may have been replaced, and then the citation's boxes would mark other words.
  async hasLost(citation, signal) {
    if (this.#document || !citation.boxes?.length) return false;
    return indexOf(await this.passages(signal), citation) < 0;
  }

  async isPdf() {
    const { name } = this;
    if (!this.#document) return /\.pdf$/i.test(name);
    const start = await this.#document.blob.slice(0, 1024).text();
    return /\.pdf$/i.test(name) ? start.includes("%PDF-") : start.startsWith("%PDF-");
  }

  release() {
    if (this.#pdf) release(`documents/pdfs/${this.#pdf.id}`);
  }
}

// `citation` needs only its `file`. `sources` are those that were attached when it was made.
export async function openSource(conversation, citation, sources = conversation.sources) {
  const source = sources.find(({ kind, name }) => (kind === "document" ? name === citation.file : citation.file.startsWith(`${name}/`)));
  const attached = source?.kind === "library" ? source : conversation.documents.find(({ id }) => id === source?.id);
  const file = attached && new SourceFile(conversation, attached, citation.file);
  // Each turn has `sources` of its own, so a library's file is fetched anew for a later answer.
  if (file?.source !== shown?.source || file?.name !== shown?.name) {
    shown?.release();
    shown = file;
  }
  byId("source-title").textContent = place(citation);
  const opener = document.activeElement;
  openPanel(panel);
  opener.scrollIntoView({ block: "nearest" }); // the conversation has become narrower
  const isPdf = Boolean(await shown?.isPdf());
  toggle.hidden = !isPdf;
  show(shown, citation, isPdf);
}

async function show(file, citation, asPages) {
  controller?.abort();
  const { signal } = (controller = new AbortController());
  toggle.textContent = asPages ? t("Show text") : t("Show pages");
  toggle.onclick = () => show(file, citation, !asPages);
  byId("pager").hidden = true;
  view.replaceChildren(el("p", { className: "waiting" }, [t("Opening…")]));
  try {
    if (!file) throw new Error(t("This file has been removed from the conversation, so only the passage is shown."));
    if (!asPages) return showText(view, await file.passages(signal), citation);
    const lost = await file.hasLost(citation, signal);
    await showPages(view, file, lost ? { page: citation.page } : citation, signal);
    if (lost) view.prepend(changedNote());
  } catch (error) {
    if (signal.aborted) return;
    showText(view, citation.passage ? [{ ...citation, text: citation.passage }] : [], citation);
    view.prepend(el("p", { className: "caution", role: "alert" }, [error.message]));
  }
}

// The server need not hold a file that no one is looking at.
export function closeSource() {
  panel.close();
  shown?.release();
  shown = null;
}

panel.addEventListener("close", () => {
  if (panel.open) return; // the event comes late, and another file has been opened since
  controller?.abort();
  view.replaceChildren();
});
panel.onkeydown = ({ key }) => {
  if (key === "Escape") panel.close();
};
byId("source-close").onclick = () => panel.close();
addEventListener("pagehide", closeSource);
