// The filter. It reads a test as `--where` does in `_select.py`, and also takes words of a name.

class Complaint extends Error {}

const BLANKS = "\\p{White_Space}\\x1c-\\x1f"; // Python's \s
const [BLANK, NAME] = [`[${BLANKS}]`, `[^${BLANKS}!<>=]+`];
const CONDITION = new RegExp(
  `^(${BLANK}*(.+?)${BLANK}*(!=|<=|>=|==|=|<|>)${BLANK}*)(.*?)${BLANK}*$`,
  "su",
);
const BEFORE_ANOTHER = new RegExp(
  `${BLANK}+(?:and${BLANK}+)?(?=${NAME}${BLANK}*(?:!=|[<>=]))`,
  "u",
);
const ORDERS = {
  "<": (a, b) => a < b,
  "<=": (a, b) => a <= b,
  ">": (a, b) => a > b,
  ">=": (a, b) => a >= b,
};

// The runs that pass. Throws a Complaint if the text is not understood.
function select(text) {
  const [, , name] = text.match(CONDITION) ?? [];
  if (name === undefined) {
    if (!/[<>=]/.test(text)) return runs.filter(search(text));
    throw new Complaint("A test starts with a name, as in lr<0.01.");
  }
  // Words may come before the first test, as in `vit lr<0.01`.
  const words = column(name) ? "" : (name.match(/^.*\s(?=\S)/s)?.[0] ?? "");
  const tests = text.slice(text.indexOf(words) + words.length);
  return runs.filter(condition(tests)).filter(search(words));
}

function search(text) {
  const words = text.toLowerCase().split(/\s+/).filter(Boolean);
  const tests = words.map((word) => [word, glob(`*${word}*`)]);
  return (run) =>
    tests.every(([word, matches]) =>
      run.searchable.some((each) => each.includes(word) || matches(each)),
    );
}

// One test, or several in a row. A value that a run really has is never taken for several.
function condition(text) {
  const [, head, name, sign, word] = text.match(CONDITION);
  const [valueOf, wanted, matches] = [column(name), readWord(word), glob(word)];
  if (!valueOf) {
    const known = [...runs[0].fields.keys(), ...data.configKeys, ...metrics];
    throw unknown(name, known, "column, setting or metric");
  }
  const equals = (value) =>
    (typeof value === "string" && (value === word || matches(value))) || same(value, wanted);
  const gap = wanted === word && word.match(BEFORE_ANOTHER);
  const isAbsent = !runs.some((run) => equals(valueOf(run)));
  if (isAbsent && /^[<>=] ?-?[.0-9]/.test(word)) {
    throw new Complaint(`“${text.trim()}” has no such sign. Use =, !=, <, <=, > or >=.`);
  }
  if (gap && isAbsent) {
    const halves = [head + word.slice(0, gap.index), word.slice(gap.index + gap[0].length)];
    const [first, rest] = halves.map(condition);
    return (run) => first(run) && rest(run);
  }
  if (name === "status" && !data.statuses.some(equals))
    throw unknown(word, data.statuses, "status");
  if (!ORDERS[sign]) return (run) => equals(valueOf(run)) !== (sign === "!=");
  if (!isNumber(wanted)) throw new Complaint(`“${text.trim()}” needs a number after ${sign}.`);
  return (run) => isNumber(valueOf(run)) && ORDERS[sign](valueOf(run), wanted);
}

// A field, else a setting, else a metric's last value. `config.` or `metrics.` says which.
function column(name) {
  if (runs[0].fields.has(name)) return (run) => run.fields.get(name);
  for (const keys of [data.configKeys, [data.seedKey]]) {
    for (const spelling of [name, name.replace(/^config\./, "")]) {
      const found = keys.includes(spelling)
        ? [spelling]
        : keys.filter((key) => key.endsWith(`.${spelling}`));
      if (found.length > 1) {
        throw new Complaint(`“${spelling}” could be ${found.join(" or ")}. Write it in full.`);
      }
      if (found.length) return (run) => run.settings.get(found[0])?.value;
    }
  }
  const metric = [name, name.replace(/^metrics\./, "")].find((key) => metrics.includes(key));
  return metric === undefined ? null : (run) => run.last.get(metric);
}

function unknown(name, known, kind) {
  const pairs = (text) => new Set([...`${text} `].map((char, i) => (text[i - 1] ?? " ") + char));
  const typed = pairs(name.toLowerCase());
  const likeness = (key) => {
    const own = pairs(key.toLowerCase().split(".").slice(-name.split(".").length).join("."));
    return (2 * [...own].filter((pair) => typed.has(pair)).length) / (own.size + typed.size);
  };
  const [near] = known
    .filter((key) => likeness(key) >= 0.5)
    .sort((a, b) => likeness(b) - likeness(a));
  const hint = near ? `Did you mean “${near}”?` : `There is: ${known.slice(0, 20).join(", ")}.`;
  return new Complaint(`There is no ${kind} “${name}”. ${hint}`);
}
