//! Java's named classes of characters, as what goes between brackets for `fancy-regex`.

const CATEGORIES: &str = "L Lu Ll Lt Lm Lo LC M Mn Mc Me N Nd Nl No P Pc Pd Ps Pe Pi Pf Po S Sm Sc Sk So \
                          Z Zs Zl Zp C Cc Cf Co Cn";
const CASED: &str = r"\p{Lowercase}\p{Uppercase}\p{Lt}";

/// For the letter of `\d` and its like, in lower case. The first three are ASCII.
pub(super) fn shorthand(letter: char) -> Option<&'static str> {
    Some(match letter {
        'd' => "0-9",
        's' => r"\x20\x09-\x0d",
        'w' => "a-zA-Z0-9_",
        'h' => r"\x20\x09\xa0\x{1680}\x{180e}\x{2000}-\x{200a}\x{202f}\x{205f}\x{3000}",
        'v' => r"\x0a-\x0d\x85\x{2028}\x{2029}",
        _ => return None,
    })
}

/// For the name in `\p{name}`. A script's name is checked when the pattern is compiled.
pub(super) fn named(name: &str, ignores_case: bool) -> Option<String> {
    let script = |name: &str| {
        let is_plain = name.chars().all(|c| c.is_ascii_alphabetic() || c == '_');
        is_plain.then(|| format!(r"\p{{sc={name}}}"))
    };
    if let Some((key, value)) = name.split_once('=') {
        return match key.to_ascii_lowercase().as_str() {
            "sc" | "script" => script(value),
            "gc" | "general_category" => category(value, ignores_case),
            _ => None,
        };
    }
    match name.strip_prefix("Is") {
        Some(name) => {
            let known = unicode(&name.to_ascii_lowercase(), ignores_case).map(Into::into);
            known.or_else(|| category(name, ignores_case)).or_else(|| script(name))
        }
        None => {
            let of_character = || unicode(&name.strip_prefix("java")?.to_ascii_lowercase(), ignores_case);
            posix(name, ignores_case)
                .or_else(of_character)
                .map(Into::into)
                .or_else(|| category(name, ignores_case))
        }
    }
}

fn posix(name: &str, ignores_case: bool) -> Option<&'static str> {
    Some(match name {
        "Lower" if !ignores_case => "a-z",
        "Upper" if !ignores_case => "A-Z",
        "Alpha" | "Lower" | "Upper" => "a-zA-Z",
        "Digit" => "0-9",
        "Alnum" => "a-zA-Z0-9",
        "XDigit" => "a-fA-F0-9",
        "Punct" => r"\x21-\x2f\x3a-\x40\x5b-\x60\x7b-\x7e",
        "Graph" => r"\x21-\x7e",
        "Print" => r"\x20-\x7e",
        "Blank" => r"\x20\x09",
        "Space" => r"\x20\x09-\x0d",
        "Cntrl" => r"\x00-\x1f\x7f",
        "ASCII" => r"\x00-\x7f",
        "javaWhitespace" => r"\x09-\x0d\x1c-\x1f[\p{Z}&&[^\xa0\x{2007}\x{202f}]]",
        "javaLetterOrDigit" => r"\p{L}\p{Nd}",
        _ => return None,
    })
}

fn unicode(name: &str, ignores_case: bool) -> Option<&'static str> {
    Some(match name {
        "lowercase" | "lower" | "uppercase" | "upper" | "titlecase" if ignores_case => CASED,
        "lowercase" | "lower" => r"\p{Lowercase}",
        "uppercase" | "upper" => r"\p{Uppercase}",
        "titlecase" => r"\p{Lt}",
        "alphabetic" | "alpha" => r"\p{Alphabetic}",
        "alnum" => r"\p{Alphabetic}\p{Nd}",
        "letter" => r"\p{L}",
        "digit" => r"\p{Nd}",
        "ideographic" => r"\p{Ideographic}",
        "punctuation" | "punct" => r"\p{P}",
        "control" | "cntrl" => r"\p{Cc}",
        "white_space" | "whitespace" | "space" => r"\p{White_Space}",
        _ => return None,
    })
}

fn category(name: &str, ignores_case: bool) -> Option<String> {
    let name = if ignores_case && ["Lu", "Ll", "Lt"].contains(&name) { "LC" } else { name };
    CATEGORIES.split_whitespace().any(|known| known == name).then(|| format!(r"\p{{gc={name}}}"))
}
