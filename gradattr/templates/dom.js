"use strict";
// Builds the elements of the ranking report. Data only ever enters the page as text nodes, never as markup.

const byId = (id) => document.getElementById(id);

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// Users' text may be in any script, so it gets a writing direction of its own.
function userText(tag, text, className = "user-text") {
  return element(tag, { className, dir: "auto" }, text);
}

function definitionList(pairs) {
  return element("dl", {}, ...pairs.flatMap(([name, text]) => [userText("dt", name), userText("dd", text)]));
}

// The elements that show a row or a target in full: its passages if the data was at hand, and otherwise its preview.
function fullText({ fields, cut, text }) {
  const nodes = [];
  if (fields?.length) nodes.push(definitionList(fields));
  else if (text) nodes.push(userText("div", text));
  if (cut) nodes.push(element("p", { className: "quiet" }, "Shortened to keep this file small."));
  return nodes;
}
