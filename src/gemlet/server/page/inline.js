// Markdown inside a line: code, emphasis and links. Every repeat is bounded, so no text makes matching quadratic.
import { el } from "./dom.js";

const SAFE_LINK = /^(https?:\/\/|mailto:)/i;
const SPAN = new RegExp(
  [
    /\\(?<escaped>[\\`*_{}[\]()#+\-.!|~<>])/,
    /(?<!`)(?<ticks>`{1,3})(?!`)(?<code>.{1,1000}?)(?<!`)\k<ticks>(?!`)/,
    /!?\[(?<label>[^[\]]{0,500})\]\((?<target>(?:[^\s()]|\([^\s()]{0,200}\)){1,2000})(?: "[^"]{0,200}")?\)/,
    /<(?<angled>https?:\/\/[^\s<>]{1,2000})>/,
    /(?<bare>https?:\/\/[\w\-.~:/?#@!$&+,;=%]{0,2000}[\w/#=])/,
    /\*\*\*(?![\s*])(?<both>.{1,1000}?)(?<!\s)\*\*\*/,
    // Looser than CommonMark, which leaves the stars in **注意：**正文.
    /\*\*(?!\s)(?<strong>.{1,1000}?)(?<!\s)\*\*(?!\*)/,
    /(?<![\w*])\*(?![\s*])(?<starred>(?:[^*]|\*\*){1,1000}?)(?<!\s)\*(?!\*)/,
    /(?<!\w)(?<bars>__?)(?![\s_])(?<barred>.{1,1000}?)(?<![\s_])\k<bars>(?!\w)/,
    /~~(?![\s~])(?<struck>.{1,1000}?)~~/,
    /(?<br><br ?\/?>)/,
  ].map((pattern) => pattern.source).join("|"),
  "gs",
);

export function inline(text, depth = 0) {
  if (depth > 5) return [text];
  const nodes = [];
  let end = 0;
  for (const match of text.matchAll(SPAN)) {
    nodes.push(text.slice(end, match.index), span(match, (inner) => inline(inner, depth + 1)));
    end = match.index + match[0].length;
  }
  return [...nodes, text.slice(end)];
}

function span(match, parse) {
  const { escaped, code, label, target, angled, bare, both, strong, starred, bars, barred, struck } = match.groups;
  if (escaped) return escaped;
  if (code) return el("code", {}, [code.replace(/^ (.+) $/, "$1")]);
  // An image becomes a link too: fetching it would tell another host what the model put in its address.
  if (target) return SAFE_LINK.test(target) ? link(target, label ? parse(label) : [target]) : match[0];
  if (angled || bare) return link(angled || bare, [angled || bare]);
  if (both) return el("strong", {}, [el("em", {}, parse(both))]);
  if (strong || bars === "__") return el("strong", {}, parse(strong || barred));
  if (starred || barred) return el("em", {}, parse(starred || barred));
  return struck ? el("del", {}, parse(struck)) : el("br");
}

const link = (href, children) => el("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, children);
