// Values as Python reads and compares them. Integers are BigInts, so that long ones stay exact.

const JSON_ATOM = /"(?:[^"\\]|\\.)*"|NaN|-?Infinity|-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][-+]?\d+)?/gs;

// As `json.loads`. Numbers pass through the parser as strings, told from text by a first letter.
function readJson(text) {
  const tag = (atom) => (atom[0] === '"' ? `"t${atom.slice(1)}` : `"n${atom}"`);
  const untag = (value) => {
    if (typeof value === "string") {
      const atom = value.slice(1);
      return value[0] === "t" ? atom : /^-?\d+$/.test(atom) ? BigInt(atom) : Number(atom);
    }
    if (Array.isArray(value)) return value.map(untag);
    if (value === null || typeof value !== "object") return value;
    if (Object.keys(value).some((key) => key[0] !== "t")) throw new SyntaxError("A key is no text");
    return new Map(Object.entries(value).map(([key, item]) => [key.slice(1), untag(item)]));
  };
  return untag(JSON.parse(text.replace(JSON_ATOM, tag)));
}

const SPELLINGS = [
  [/^(|~|null|Null|NULL)$/, () => null],
  [/^([tT]rue|TRUE|[yY]es|YES|[oO]n|ON)$/, () => true],
  [/^([fF]alse|FALSE|[nN]o|NO|[oO]ff|OFF)$/, () => false],
  [
    /^[-+]?(\d[\d_]*|0x_*[\da-fA-F][\da-fA-F_]*|0b_*[01][01_]*)$/,
    (word) => BigInt(word.replace(/[-+_]/g, "")) * (word[0] === "-" ? -1n : 1n),
  ],
  [
    /^(([-+]?\d[\d_]*\.|\.\d)[\d_]*([eE][-+]\d+)?|[-+]?\d+(_\d+)*(\.[\d_]*)?[eE][-+]?\d+)$/,
    (word) => Number(word.replaceAll("_", "")),
  ],
  [/^(-?inf|[-+]?\.(inf|Inf|INF))$/, (word) => (word[0] === "-" ? -Infinity : Infinity)],
  [/^(nan|\.(nan|NaN|NAN))$/, () => NaN],
];

// The value that a word in a test means: as JSON, or else as in a config file, or else itself.
function readWord(word) {
  try {
    return readJson(word);
  } catch {
    const [, read] = SPELLINGS.find(([pattern]) => pattern.test(word)) ?? [];
    return read ? read(word) : word;
  }
}

const isNumber = (value) => typeof value === "number" || typeof value === "bigint";

function same(a, b) {
  if (isNumber(a) && isNumber(b)) return a == b || (a !== a && b !== b);
  if (Array.isArray(a) && Array.isArray(b)) {
    return a.length === b.length && a.every((item, index) => same(item, b[index]));
  }
  if (a instanceof Map && b instanceof Map) {
    return a.size === b.size && [...a].every(([key, item]) => same(item, b.get(key)));
  }
  return a === b;
}

// As `fnmatch.fnmatchcase`: a test of whether a text matches `*`, `?`, `[a-z]` and `[!a-z]`.
function glob(pattern) {
  const literal = (char) => `\\u{${char.codePointAt(0).toString(16)}}`;
  const range = (_, low, high = low) =>
    low.codePointAt(0) <= high.codePointAt(0) ? `${literal(low)}-${literal(high)}` : "";
  const stretches = [""];
  for (const [part, not, set] of pattern.matchAll(/\[(!|(?!!))(.[^\]]*)\]|./gsu)) {
    const members = set?.replace(/(.)(?:-(.))?/gsu, range);
    const one = set ? `[${not && "^"}${members}]` : part === "?" ? "." : literal(part);
    stretches.push(part === "*" ? "" : stretches.pop() + one);
  }
  // A lookahead is never tried again, so many stars cannot make the search hang.
  const source = stretches.map((stretch, index) => {
    if (index === 0) return stretch;
    return index < stretches.length - 1 ? `(?=(.*?${stretch}))\\${index}` : `.*${stretch}`;
  });
  const whole = new RegExp(`^${source.join("")}$`, "su");
  return (text) => whole.test(text);
}
