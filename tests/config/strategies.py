from hypothesis import strategies as st

AWKWARD = [
    *("1e-3", "5E-6", "1_000", "010", "08", "0x1f", "-.5", "20:00:00", "2024-01-01", ".inf", "nan"),
    *("no", "On", "true", "null", "None", "~", "", " ", " a", "a b", "a #1", "a: b", "a,b", "<<"),
    *("${x}", "\\${x}", "${", "???", "_base_", "=", "a=b", "--x", "-h", "*a", "!!int 1", "[1]"),
    *("{a}", "(1, 2)", "'a'", '"a"', "it's", "C:\\new", "naïve 猫 🙂", "a\nb\n", "\x85", "\udc80"),
]
texts = st.sampled_from(AWKWARD) | st.text(max_size=8)
leaves = st.none() | st.booleans() | st.integers() | st.floats() | texts
keys = texts | st.integers(2, 99)
values = st.recursive(
    leaves,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=8,
)
configs = st.dictionaries(keys, values, max_size=5)

_PIECES = [
    *"ab01.,:=+-_[]{}()'\"\\#&*!|>%?~ \t\n\x00",
    *("a: ", "b: ", "\n  ", "- ", "&x ", "*x", "<<: ", "---\n", "${", "${a}", "${b}", "${oc.env:"),
    *("???", "null", "_base_: ", "!!int ", "!!set ", "!!omap ", "!!binary ", "!!map ", "\\U9"),
    *("!!python/object/apply:pathlib.Path ", "!!python/object/new:numpy.dtype ", "args", "é"),
]
noise = st.lists(st.sampled_from(_PIECES), max_size=12).map("".join)
