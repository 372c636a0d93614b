// Inexact matching for the search: spelling variants, aliases, near names and terms.
const MAX_SUGGESTIONS = 12;
// A shorter query is contained in too many names, and is within one edit of too many.
const MIN_INEXACT_LENGTH = 3;
const GREEK_LETTERS = { α: "alpha", β: "beta", γ: "gamma", δ: "delta", κ: "kappa" };

// Ignore letter case, punctuation and the species prefix of a microRNA: "ER α" is ER-alpha, and "miR21" is hsa-mir-21.
function simplifyName(name) {
  const spelled = name.trim().toLowerCase().replace(/[αβγδκ]/g, (letter) => GREEK_LETTERS[letter]);
  return spelled.replace(/^[a-z]{3}-(?=mir-|let-)/, "").replace(/[^\p{L}\p{N}]/gu, "");
}

// Return whether one insertion, deletion, substitution or transposition turns one string into the other.
function isWithinOneEdit(first, second) {
  if (Math.abs(first.length - second.length) > 1) return false;
  let start = 0;
  while (start < first.length && first[start] === second[start]) start += 1;
  const [a, b] = [first.slice(start), second.slice(start)];
  const isTransposed = a[0] === b[1] && a[1] === b[0] && a.slice(2) === b.slice(2);
  return a.slice(1) === b.slice(1) || a.slice(1) === b || a === b.slice(1) || isTransposed;
}

// List the symbols that begin with the query, then those that are one edit away, and then those that contain it.
function suggestSymbols(index, query) {
  const key = simplifyName(query);
  const criteria = [(name) => name.startsWith(key)];
  if (key.length >= MIN_INEXACT_LENGTH) criteria.push((name) => isWithinOneEdit(name, key), (name) => name.includes(key));
  const symbols = criteria.flatMap((matches) => index.symbols.filter((_, gene) => matches(index.simpleNames[gene])).sort(collator.compare));
  return key ? [...new Set(symbols)] : [];
}

// Return the rows of the enrichment table whose term has the query as its id, or each of its words in its name.
function findTermRows(index, query) {
  const words = query.split(/[\s_-]+/).map(simplifyName).filter(Boolean);
  if (words.join("").length < MIN_INEXACT_LENGTH) return [];
  const { ids, names, codes, q } = index.terms;
  const isMatch = names.map((name, code) => {
    const simpleName = simplifyName(name);
    return simplifyName(ids[code]) === words.join("") || words.every((word) => simpleName.includes(word));
  });
  return [...codes.keys()].filter((row) => isMatch[codes[row]]).sort((a, b) => q[a] - q[b]);
}
