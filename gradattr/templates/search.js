// Decides which rows and targets match what is typed in a search box.

const QUOTED_PHRASE = /["“”„«»]([^"“”„«»]*)(?:["“”„«»]|$)|(?:^|\s)['‘](.+?)['’](?=\s|$)/g;

function normalize(text) {
  return text.normalize("NFKC").toLowerCase().replace(/\s+/g, " ");
}

// Returns a test for a row or a target. The query "row 7", "target 7" or "#7" asks for that number alone.
// Otherwise every word and every quoted phrase must occur in it.
function matcher(query) {
  const normalized = normalize(query).trim();
  const number = normalized.match(/^(?:(?:row|target) ?#?|#)(\d[\d,]*)$/)?.[1].replaceAll(",", "");
  if (number) return (item) => (item.row ?? item.number) === Number(number);
  const phrases = [...normalized.matchAll(QUOTED_PHRASE)].map((match) => match[1] ?? match[2]);
  const terms = [...phrases, ...normalized.replace(QUOTED_PHRASE, " ").split(" ")];
  return ({ row, name, text, group, fields = [] }) => {
    // A phrase must lie within one passage, and no normalized term contains a line break.
    const passages = [row, name, text, group, ...fields.map(([, passage]) => passage)];
    const searched = passages.map((passage) => normalize(String(passage ?? ""))).join("\n");
    return terms.every((term) => searched.includes(term));
  };
}
