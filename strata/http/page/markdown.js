// The Markdown that models write, as DOM nodes. HTML in it stays text, and an image becomes a link.

import { copyButton, element } from "./dom.js";

const MAX_DEPTH = 12; // of lists, quotes and emphasis; what lies deeper is plain text
const FENCE = /^( *)(`{3,}(?!`)(?=[^`]*$)|~{3,})\s*(\S*)/;
const HEADING = /^ {0,3}(#{1,6}) (.*)/;
const RULE = /^ {0,3}([-*_])( *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) /;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[ |:-]+$/;

// Spans have a longest length, so that marks which are never closed cost linear time.
const INLINE = new RegExp(
  [
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    /(?<!`)(?<ticks>`{1,3})(?!`)(?<code>.{1,500}?)(?<!`)\k<ticks>(?!`)/,
    /!?\[(?<label>[^[\]]{0,500})\]\((?<target>(?:[^\s()]|\([^\s()]{0,100}\)){1,2000})(?: "[^"]{0,200}")?\)/,
    /(?<url>https?:\/\/[^\s<>`]{0,2000}[^\s<>`.,;:!?'")\]*])/,
    /(?<mark>\*{1,3}|~~|(?<![\p{L}\p{N}_])_{1,3})(?![\s*_])(?<inner>.{1,500}?)(?<![\s\\])(?:(?<!\*)|(?=\*\*))\k<mark>(?![*_]|(?<=_)[\p{L}\p{N}])/u,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "gsu",
);

function inline(text, depth) {
  if (depth > MAX_DEPTH) return [text];
  const nodes = [];
  let end = 0;
  for (const match of text.matchAll(INLINE)) {
    nodes.push(text.slice(end, match.index), span(match, depth + 1));
    end = match.index + match[0].length;
  }
  return [...nodes, text.slice(end)];
}

function span(match, depth) {
  const { escaped, code, label, target, url, mark, inner } = match.groups;
  if (escaped) return escaped;
  if (code) return element("code", {}, [code]);
  if (mark) {
    const children = inline(inner, depth);
    if (mark.length === 3) return element("strong", {}, [element("em", {}, children)]);
    return element(mark === "~~" ? "del" : mark.length === 2 ? "strong" : "em", {}, children);
  }
  const href = url ?? target;
  if (!/^(https?:\/\/|mailto:)/i.test(href)) return match[0];
  return element("a", { href, target: "_blank", rel: "noreferrer" }, label ? inline(label, depth) : [href]);
}

const indent = (line) => line.search(/[^ ]|$/);
const dedent = (line, width) => line.slice(Math.min(width, indent(line)));
const isTable = (lines, at) => lines[at].includes("|") && TABLE_RULE.test(lines[at + 1] ?? "");
const opensBlock = (line) => [FENCE, HEADING, RULE, QUOTE, ITEM].some((pattern) => pattern.test(line));

function until(lines, at, ends) {
  while (at < lines.length && !ends(lines[at], at)) at++;
  return at;
}

// Each of the next functions gives the node that starts at line `at`, and the line after it.

function codeBlock(lines, at) {
  const [, spaces, fence, language] = FENCE.exec(lines[at]);
  const end = until(lines, at + 1, (line) => line.trim().startsWith(fence) && /^[`~]+$/.test(line.trim()));
  const code = lines.slice(at + 1, end).map((line) => dedent(line, spaces.length)).join("\n");
  const head = element("div", { className: "row note" }, [element("span", {}, [language]), copyButton(() => code)]);
  return [element("div", { className: "code" }, [head, element("pre", {}, [element("code", {}, [code])])]), end + 1];
}

function list(lines, at, depth) {
  const [, spaces, number] = ITEM.exec(lines[at]);
  const node = number ? element("ol", { start: number }) : element("ul");
  for (let item; (item = ITEM.exec(lines[at] ?? "")) && !item[2] === !number; ) {
    const end = until(lines, at + 1, (line) => line.trim() && indent(line) < spaces.length + 2);
    const rest = lines.slice(at + 1, end).map((line) => dedent(line, item[0].length));
    node.append(element("li", {}, nested([lines[at].slice(item[0].length), ...rest], depth)));
    at = end;
  }
  return [node, at];
}

function table(lines, at, depth) {
  const row = (tag, line) => {
    const cells = line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/);
    return element("tr", {}, cells.map((cell) => element(tag, {}, inline(cell.trim(), depth))));
  };
  const end = until(lines, at + 2, (line) => !line.includes("|"));
  const rows = [row("th", lines[at]), ...lines.slice(at + 2, end).map((line) => row("td", line))];
  return [element("div", { className: "table" }, [element("table", {}, rows)]), end];
}

function block(lines, at, depth) {
  const heading = HEADING.exec(lines[at]);
  if (heading) return [element(`h${heading[1].length}`, {}, inline(heading[2], depth)), at + 1];
  if (FENCE.test(lines[at])) return codeBlock(lines, at);
  if (RULE.test(lines[at])) return [element("hr"), at + 1];
  if (ITEM.test(lines[at])) return list(lines, at, depth);
  if (QUOTE.test(lines[at])) {
    const end = until(lines, at, (line) => !QUOTE.test(line));
    return [element("blockquote", {}, nested(lines.slice(at, end).map((line) => line.replace(QUOTE, "")), depth)), end];
  }
  if (isTable(lines, at)) return table(lines, at, depth);
  const end = until(lines, at + 1, (line, next) => !line.trim() || opensBlock(line) || isTable(lines, next));
  return [element("p", {}, inline(lines.slice(at, end).join("\n"), depth)), end];
}

function blocks(lines, depth) {
  const found = [];
  for (let at = 0; (at = until(lines, at, (line) => line.trim())) < lines.length; ) {
    const [node, end] = block(lines, at, depth);
    found.push({ node, at });
    at = end;
  }
  return found;
}

function nested(lines, depth) {
  return depth < MAX_DEPTH ? blocks(lines, depth + 1).map(({ node }) => node) : [lines.join("\n")];
}

/** Text that grows. Only its last two blocks can still change, so only those are parsed again. */
export class Markdown {
  node = element("div", { className: "markdown" });
  #text = "";
  #open = [];

  append(text) {
    if (!text) return;
    const lines = (this.#text + text.replaceAll("\r", "")).split("\n");
    const found = blocks(lines, 0);
    for (const { node } of this.#open) node.remove();
    for (const { node } of found) this.node.append(node);
    this.#open = found.slice(-2);
    this.#text = lines.slice(this.#open[0]?.at).join("\n");
  }
}
