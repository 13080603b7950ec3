// How a turn looks. While it runs, its parts grow in place; what stands under it is made when it ends.
import { citationButton, list, passageButton } from "./citations.js";
import { ask, labelled } from "./dialogs.js";
import { button, copyButton, el, fold } from "./dom.js";
import { answered, redo } from "./exchange.js";
import { t } from "./language.js";
import { renderMarkdown } from "./markdown.js";
import { downloadSheet, findingItem, recordTable } from "./results.js";
import { openSource } from "./source.js";
import { answerOf, cautions, coverageNote, progressNote, supportNote, WEAK_SUPPORT, withSources } from "./wording.js";

const MOST_CAUTIONS = 4; // more are folded, as in a library with many unreadable files

export class TurnView {
  #conversation;
  #turn;
  #ended = false;
  #thought = el("div", { className: "markdown" });
  #fold = el("details", { hidden: true }, [el("summary", {}, [t("Reasoning")]), this.#thought]);
  #body = el("div", { className: "markdown answer" });
  #results = el("ol", { className: "results" });
  #status = el("div", { className: "notes" });
  #reply = el("article", { className: "reply", ariaLabel: t("Reply"), ariaBusy: "true" });
  #open = (citation) => openSource(this.#conversation, citation, this.#turn.sources);

  constructor(conversation, turn) {
    this.#conversation = conversation;
    this.#turn = turn;
    const pictures = (turn.images ?? []).map(({ url, name }) => el("img", { src: url, alt: name }));
    const asked = el("article", { className: "user", ariaLabel: t("You"), dir: "auto" }, [...pictures, turn.question]);
    const edit = !turn.options && button(t("Edit"), () => this.#edit(), { className: "quiet edit" });
    this.#reply.append(this.#fold, this.#body, this.#results, this.#status);
    this.node = el("div", { className: "turn" }, [el("div", { className: "asked" }, [asked, edit]), this.#reply]);
  }

  update() {
    if (this.#ended) return;
    const [conversation, turn] = [this.#conversation, this.#turn];
    this.#fold.hidden = !turn.reasoning.trim();
    renderMarkdown(this.#thought, turn.reasoning);
    renderMarkdown(this.#body, answerOf(turn));
    const shown = this.#results.childElementCount;
    for (const finding of turn.findings?.slice(shown) ?? []) this.#results.append(findingItem(finding, this.#open));
    for (const record of turn.records?.slice(shown) ?? []) this.#results.append(recordTable(conversation, turn, record, this.#open));
    if (conversation.running?.turn === turn) {
      this.#status.textContent = turn.kind === "chat" ? "" : progressNote(conversation);
      return;
    }
    this.#ended = true;
    this.#status.before(...this.#evidence().filter(Boolean));
    const facts = this.#facts().flatMap((fact) => [el("span", {}, [fact]), " "]);
    this.#status.replaceChildren(el("span", { className: "facts" }, facts), el("div", {}, this.#actions()));
    this.#reply.ariaBusy = "false";
  }

  // What a screen reader says when the turn has ended.
  get summary() {
    const turn = this.#turn;
    const found = turn.findings && t("Findings: {count}", { count: turn.findings.length });
    const filled = turn.records && t("Records: {count}", { count: turn.records.length });
    return [this.#body.textContent, found, filled, ...cautions(turn), ...this.#facts()].filter(Boolean).join(" ");
  }

  #evidence() {
    const { result, scan, problem } = this.#turn;
    const passages = (label, hits) => list(label, hits.map((hit) => passageButton(hit, this.#open)));
    const notes = cautions(this.#turn).map((note) => el("p", { className: "caution" }, [note]));
    // What a clause that was wrongly cited does say, and the clause that was meant.
    const wrong = result?.references?.filter(({ verdict }) => verdict !== "found") ?? [];
    const misquoted = wrong.flatMap((one) => [one, one.fits]).filter((one) => one?.quote);
    const more = notes.splice(MOST_CAUTIONS);
    return [
      result?.working && el("p", { className: "working" }, [el("small", {}, [t("Working")]), result.working]),
      result?.citations.length && list(t("Citations"), result.citations.map((one) => citationButton(one, this.#open))),
      result?.nearest.length && el("div", { className: "nearest" }, [t("The nearest passages"), passages(t("The nearest passages"), result.nearest)]),
      scan?.unmet.length && el("p", { className: "nearest" }, [t("Nothing found for: {checks}", { checks: scan.unmet.join(", ") })]),
      ...notes,
      misquoted.length && list(t("Citations"), misquoted.map((one) => citationButton({ ...one, passage: one.quote }, this.#open))),
      more.length && fold(t("{count} more warnings", { count: more.length }), more),
      result?.found && result.support < WEAK_SUPPORT && el("p", { className: "caution" }, [supportNote(result.support)]),
      result?.passages.length && fold(t("What was read"), [passages(t("What was read"), result.passages)]),
      problem && el("p", { className: "problem", role: "alert" }, [problem]),
    ];
  }

  #facts() {
    const { state, result, scan, usage, timings } = this.#turn;
    const speed = timings?.completion_tokens_per_second;
    const coverage = (result ?? scan)?.coverage;
    const facts = [
      state === "stopped" && t("Stopped"),
      state === "unfinished" && t("Not finished"),
      coverage && coverageNote(coverage),
      result?.found && result.support >= WEAK_SUPPORT && supportNote(result.support),
      usage && t("{completion_tokens} tokens", usage),
      speed && t("{speed} tokens/s", { speed: speed.toFixed(1) }),
      timings && t("first after {seconds} s", { seconds: timings.first_token_seconds.toFixed(2) }),
      usage && t("{cached_tokens} of {prompt_tokens} prompt tokens cached", { ...usage, ...usage.prompt_tokens_details }),
    ];
    return facts.filter(Boolean);
  }

  #actions() {
    const [conversation, turn] = [this.#conversation, this.#turn];
    const again = turn.options || !answered(turn) ? t("Try again") : t("Regenerate");
    return [
      turn.text && copyButton(() => withSources(turn)),
      turn.options && answered(turn) && button(t("Download sheet"), () => downloadSheet(conversation, turn)),
      !(turn.options && turn.state === "done") && button(again, () => redo(conversation, turn), { className: "again" }),
    ];
  }

  async #edit() {
    const [conversation, turn] = [this.#conversation, this.#turn];
    const count = conversation.turns.filter(({ id }) => id > turn.id).length;
    const text = el("textarea", { value: turn.question, rows: 5, dir: "auto", required: !turn.images.length });
    const sent = await ask({
      title: t("Edit and send again"),
      note: count ? t("This replaces the reply, and removes your later messages ({count}).", { count }) : t("This replaces the reply."),
      fields: [labelled(t("Your message"), text)],
      actions: { send: t("Send again") },
    });
    if (sent) redo(conversation, turn, text.value.trim() || turn.question);
  }
}
