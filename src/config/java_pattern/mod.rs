//! Rewrites a pattern of `java.util.regex` for `fancy-regex`, which reads much of the same syntax differently.
//!
//! Nothing is passed through: the result has no flags, no shorthands and no names, and spells each character as its
//! number. What this module does not know is an error, which is the end of a sentence "the rule has ...".

use std::collections::BTreeMap;

mod property;

const MAX_DEPTH: usize = 20;
const WORD: &str = "[a-zA-Z0-9_]";
/// The ends of a line, except `\n`.
const OTHER_ENDS: &str = r"\r\x85\x{2028}\x{2029}";

pub struct JavaPattern {
    pub text: String,
    pub groups: usize,
    pub names: BTreeMap<String, usize>,
}

/// Java's `i`, `m`, `s`, `d`, `u` and `x`.
#[derive(Clone, Copy, Default)]
struct Flags {
    ignores_case: bool,
    multiline: bool,
    dot_all: bool,
    unix_lines: bool,
    unicode_case: bool,
    comments: bool,
}

struct Part {
    text: String,
    may_be_empty: bool,
}

impl Part {
    fn character(text: String) -> Self {
        Self { text, may_be_empty: false }
    }

    fn position(text: &str) -> Self {
        Self { text: format!("(?:{text})"), may_be_empty: true }
    }
}

#[derive(Default)]
struct Group {
    /// Unknown until it is closed.
    may_be_empty: Option<bool>,
    /// A match may skip this group.
    is_optional: bool,
    /// It is within a part that is not backtracked into. If the match then goes another way, Java keeps its text.
    is_committed: bool,
}

enum Escaped {
    Character(char),
    /// With its brackets.
    Class(String),
}

struct Reader<'a> {
    rest: &'a str,
    flags: Flags,
    depth: usize,
    groups: Vec<Group>,
    names: BTreeMap<String, usize>,
}

impl JavaPattern {
    pub fn from_java(java: &str) -> Result<Self, String> {
        let (rest, (flags, depth, groups, names)) = (&without_quotes(java), Default::default());
        let mut reader = Reader { rest, flags, depth, groups, names };
        let text = reader.alternatives()?.text;
        if !reader.rest.is_empty() {
            return Err("a ) that closes nothing".into());
        }
        if reader.groups.iter().any(|group| group.is_optional && group.is_committed) {
            return Err("an optional group within a look-around, an atomic group or a possessive repetition; write it as (?:...)".into());
        }
        Ok(Self { text, groups: reader.groups.len(), names: reader.names })
    }
}

fn by_number(c: char) -> String {
    format!(r"\x{{{:x}}}", u32::from(c))
}

/// Spells out what is between `\Q` and `\E`, which Java too does first.
fn without_quotes(java: &str) -> String {
    let (mut plain, mut rest) = (String::new(), java.chars());
    while let Some(c) = rest.next() {
        match rest.as_str().strip_prefix('Q') {
            Some(after) if c == '\\' => {
                let (quoted, after) = after.split_once(r"\E").unwrap_or((after, ""));
                plain.extend(quoted.chars().map(by_number));
                rest = after.chars();
            }
            _ if c == '\\' => plain.extend([c].into_iter().chain(rest.next())),
            _ => plain.push(c),
        }
    }
    plain
}

impl<'a> Reader<'a> {
    fn next(&mut self) -> Option<char> {
        let c = self.rest.chars().next()?;
        self.rest = &self.rest[c.len_utf8()..];
        Some(c)
    }

    fn take(&mut self, text: &str) -> bool {
        self.rest.strip_prefix(text).map(|rest| self.rest = rest).is_some()
    }

    fn take_until(&mut self, end: char) -> Result<&'a str, String> {
        let text;
        (text, self.rest) = self.rest.split_once(end).ok_or(format!("a missing {end}"))?;
        Ok(text)
    }

    fn skip_comments(&mut self) {
        while self.flags.comments {
            self.rest = self.rest.trim_start_matches(|c| matches!(c, ' ' | '\t'..='\r'));
            if !self.take("#") {
                break;
            }
            self.rest = self.rest.trim_start_matches(|c| !matches!(c, '\n' | '\r'));
        }
    }

    fn nested<T>(&mut self, read: impl FnOnce(&mut Self) -> Result<T, String>) -> Result<T, String> {
        if self.depth == MAX_DEPTH {
            return Err(format!("brackets nested more than {MAX_DEPTH} deep"));
        }
        self.depth += 1;
        let part = read(self);
        self.depth -= 1;
        part
    }

    /// Up to a closing parenthesis or the end.
    fn alternatives(&mut self) -> Result<Part, String> {
        let (mut text, mut some_may_be_empty, mut this_may_be_empty) = (String::new(), false, true);
        let (first_group, mut has_choice) = (self.groups.len(), false);
        loop {
            self.skip_comments();
            let next_group = self.groups.len();
            if self.rest.is_empty() || self.rest.starts_with(')') {
                self.groups[first_group..].iter_mut().for_each(|group| group.is_optional |= has_choice);
                return Ok(Part { text, may_be_empty: some_may_be_empty || this_may_be_empty });
            }
            if self.take("|") {
                text.push('|');
                has_choice = true;
                some_may_be_empty |= std::mem::replace(&mut this_may_be_empty, true);
            } else if let Some(atom) = self.atom()? {
                let part = self.repeated(atom, next_group)?;
                text += &part.text;
                this_may_be_empty &= part.may_be_empty;
            }
        }
    }

    /// `None` for flags that stand alone.
    fn atom(&mut self) -> Result<Option<Part>, String> {
        let Flags { multiline, dot_all, unix_lines, .. } = self.flags;
        Ok(Some(match self.next().expect("the caller has seen one") {
            '(' => return self.nested(Self::group),
            '[' => Part::character(self.nested(Self::class)?),
            '\\' => self.escape_outside_class()?,
            '.' if dot_all => Part::character("(?s:.)".into()),
            '.' if unix_lines => Part::character(r"[^\n]".into()),
            '.' => Part::character(format!(r"[^\n{OTHER_ENDS}]")),
            '^' if !multiline => Part::position(r"\A"),
            '^' if unix_lines => Part::position(r"(?<![^\n])(?!\z)"),
            '^' => Part::position(&format!(r"(?<![^\n{OTHER_ENDS}])(?!\z|(?<=\r)\n)")),
            '$' => self.end_of_line(multiline),
            mark @ ('*' | '+' | '?' | '{') => return Err(format!("a {mark} that follows nothing to repeat")),
            c => Part::character(format!("[{}]", self.range(c, c)?)),
        }))
    }

    /// Even without the flag `m`, it matches before a line's end that is the last thing in the text.
    fn end_of_line(&self, multiline: bool) -> Part {
        let last = if multiline { "" } else { r"\z" };
        if self.flags.unix_lines {
            return Part::position(&format!(r"(?=\z|\n{last})"));
        }
        Part::position(&format!(r"(?=\z|(?:\r\n|[\n{OTHER_ENDS}]){last})(?!(?<=\r)\n)"))
    }

    /// The groups from `first_group` on are within `atom`.
    fn repeated(&mut self, atom: Part, first_group: usize) -> Result<Part, String> {
        self.skip_comments();
        let (least, most) = match self.rest.chars().next() {
            Some('?' | '*' | '+' | '{') => self.counts()?,
            _ => return Ok(atom),
        };
        // Engines differ in whether a last, empty round counts.
        if atom.may_be_empty && most.is_none_or(|most| most > 1) {
            return Err(
                "a repetition of something that may be empty, as in (a*)+; make that part match at least \
                        one character"
                    .into(),
            );
        }
        let text =
            format!("{}{{{least},{}}}", atom.text, most.map(|most| most.to_string()).unwrap_or_default());
        self.skip_comments();
        let text = if self.take("?") {
            text + "?"
        } else if self.take("+") {
            self.groups[first_group..].iter_mut().for_each(|group| group.is_committed = true);
            format!("(?>{text})")
        } else {
            text
        };
        self.groups[first_group..].iter_mut().for_each(|group| group.is_optional |= least == 0);
        Ok(Part { text, may_be_empty: atom.may_be_empty || least == 0 })
    }

    fn counts(&mut self) -> Result<(u16, Option<u16>), String> {
        let counts = match self.next() {
            Some('?') => "0,1",
            Some('*') => "0,",
            Some('+') => "1,",
            _ => self.take_until('}')?,
        };
        let (least, most) = counts.split_once(',').unwrap_or((counts, counts));
        match (least.parse(), most.parse()) {
            (Ok(least), _) if most.is_empty() => Ok((least, None)),
            (Ok(least), Ok(most)) if least <= most => Ok((least, Some(most))),
            _ => Err(format!("the count {{{}}}; a brace is \\{{", counts.escape_debug())),
        }
    }

    /// After its opening parenthesis.
    fn group(&mut self) -> Result<Option<Part>, String> {
        let outer = self.flags;
        self.skip_comments();
        let marks = ["?=", "?!", "?<=", "?<!", "?>"].into_iter().find(|marks| self.take(marks));
        let (opening, number) = match marks {
            Some(marks) => (marks, None),
            None if self.take("?<") => {
                let name = self.take_until('>')?;
                let is_valid = name.starts_with(|c: char| c.is_ascii_alphabetic())
                    && name.chars().all(|c| c.is_ascii_alphanumeric());
                if !is_valid || self.names.insert(name.into(), self.groups.len() + 1).is_some() {
                    return Err(format!("a group named {name:?}; each needs letters and digits of its own"));
                }
                ("", Some(self.groups.len()))
            }
            None if self.take("?") => match self.read_flags()? {
                ':' => ("?:", None),
                _ => return Ok(None),
            },
            None => ("", Some(self.groups.len())),
        };
        if number.is_some() {
            self.groups.push(Group::default());
        }
        let first_inner = self.groups.len();
        let inner = self.alternatives()?;
        if !self.take(")") {
            return Err("a missing )".into());
        }
        self.flags = outer;
        if let Some(number) = number {
            self.groups[number].may_be_empty = Some(inner.may_be_empty);
        }
        for group in &mut self.groups[first_inner..] {
            group.is_committed |= marks.is_some();
            group.is_optional |= opening == "?!";
        }
        // Java finds where to start from the greatest length, and the engines differ on anything but plain text.
        let is_simple = self.groups.len() == first_inner
            && !["(?=", "(?!", "(?<", "(?>", r"(?:\", ",}"]
                .iter()
                .any(|mark| inner.text.replace(r"(?:\A)", "").contains(mark));
        if opening.starts_with("?<") && !is_simple {
            return Err("a look-behind with more in it than characters, choices, bounded counts and ^".into());
        }
        let only_looks = marks.is_some_and(|marks| marks != "?>");
        Ok(Some(Part {
            text: format!("({opening}{})", inner.text),
            may_be_empty: inner.may_be_empty || only_looks,
        }))
    }

    /// Returns the `:` or `)` that ends them.
    fn read_flags(&mut self) -> Result<char, String> {
        let mut is_set = true;
        loop {
            match self.next().ok_or("a missing )")? {
                'i' => self.flags.ignores_case = is_set,
                'm' => self.flags.multiline = is_set,
                's' => self.flags.dot_all = is_set,
                'd' => self.flags.unix_lines = is_set,
                'u' => self.flags.unicode_case = is_set,
                'x' => self.flags.comments = is_set,
                '-' if is_set => is_set = false,
                end @ (':' | ')') => return Ok(end),
                other => return Err(format!("the flag {}, which spool lacks", other.escape_debug())),
            }
        }
    }

    /// After its opening bracket. A leading `^` negates all of it, and `&&` binds more loosely than the rest.
    fn class(&mut self) -> Result<String, String> {
        let negation = if self.take("^") { "^" } else { "" };
        let (mut operands, mut items) = (Vec::new(), String::new());
        loop {
            self.skip_comments();
            let is_first = operands.is_empty() && items.is_empty();
            let is_last = !is_first && self.take("]");
            if is_last || self.take("&&") {
                if items.is_empty() || (!is_last && self.rest.starts_with('&')) {
                    return Err("a && that lacks one of its sides".into());
                }
                operands.push(format!("[{}]", std::mem::take(&mut items)));
                if is_last {
                    return Ok(format!("[{negation}{}]", operands.join("&&")));
                }
            } else if self.take("[") {
                items += &self.nested(Self::class)?;
            } else {
                items += &self.class_item()?;
            }
        }
    }

    /// A dash is itself unless it stands between two single characters.
    fn class_item(&mut self) -> Result<String, String> {
        let low = match self.class_character()? {
            Escaped::Class(class) => return Ok(class),
            Escaped::Character(c) => c,
        };
        self.skip_comments();
        if self.rest.starts_with("-]") || self.rest.starts_with("-[") || !self.take("-") {
            return self.range(low, low);
        }
        self.skip_comments();
        match self.class_character()? {
            Escaped::Character(high) if low <= high => self.range(low, high),
            _ => Err(format!("a range from {low:?} that leads to no later character")),
        }
    }

    fn class_character(&mut self) -> Result<Escaped, String> {
        match self.next().ok_or("a missing ]")? {
            '\\' => self.escape(),
            c => Ok(Escaped::Character(c)),
        }
    }

    /// For between brackets. The flag `i` adds the other case of ASCII letters only.
    fn range(&self, low: char, high: char) -> Result<String, String> {
        let mut text = by_number(low);
        // Between brackets `fancy-regex` turns a number back into its character, and would then see [:alpha:].
        if low < high || low == ':' {
            text += &format!("-{}", by_number(high));
        }
        if self.flags.ignores_case {
            if self.flags.unicode_case {
                return Err("the flags i and u together; list both cases of a letter beyond ASCII".into());
            }
            let pairs = ('a'..='z').zip('A'..='Z');
            for (lower, upper) in
                pairs.filter(|pair| [pair.0, pair.1].iter().any(|c| (low..=high).contains(c)))
            {
                text.extend([lower, upper]);
            }
        }
        Ok(text)
    }

    fn escape_outside_class(&mut self) -> Result<Part, String> {
        let before = self.rest;
        Ok(match self.next() {
            Some('A') => Part::position(r"\A"),
            Some('z') => Part::position(r"\z"),
            Some('Z') => self.end_of_line(false),
            Some('b') => Part::position(&format!("(?<={WORD})(?!{WORD})|(?<!{WORD})(?={WORD})")),
            Some('B') => Part::position(&format!("(?<={WORD})(?={WORD})|(?<!{WORD})(?!{WORD})")),
            Some('k') if self.take("<") => {
                let name = self.take_until('>')?;
                self.back_reference(
                    *self.names.get(name).ok_or(format!("no group named {name:?} before \\k"))?,
                )?
            }
            Some(first @ '1'..='9') => {
                // As many digits as still name a group.
                let mut number = first as usize - '0' as usize;
                while let Some(digit) = self.rest.chars().next().and_then(|next| next.to_digit(10))
                    && number * 10 + digit as usize <= self.groups.len()
                {
                    number = number * 10 + digit as usize;
                    self.next();
                }
                self.back_reference(number)?
            }
            _ => {
                self.rest = before;
                Part::character(match self.escape()? {
                    Escaped::Character(c) => format!("[{}]", self.range(c, c)?),
                    Escaped::Class(class) => class,
                })
            }
        })
    }

    fn back_reference(&self, number: usize) -> Result<Part, String> {
        match self.groups.get(number - 1).and_then(|group| group.may_be_empty) {
            Some(may_be_empty) if !self.flags.ignores_case => {
                Ok(Part { text: format!(r"(?:\{number})"), may_be_empty })
            }
            _ => Err("a back reference under the flag i, or to a group that is not closed before it".into()),
        }
    }

    /// After its backslash.
    fn escape(&mut self) -> Result<Escaped, String> {
        let letter = self.next().ok_or("a backslash at its end")?;
        let class = |inner: &str| {
            Ok(Escaped::Class(format!("[{}{inner}]", if letter.is_ascii_uppercase() { "^" } else { "" })))
        };
        if let Some(inner) = property::shorthand(letter.to_ascii_lowercase()) {
            return class(inner);
        }
        let number = match letter {
            'p' | 'P' => {
                let name = if self.take("{") {
                    self.take_until('}')?.into()
                } else {
                    String::from_iter(self.next())
                };
                let unknown = || format!("the class {name:?}, which spool lacks");
                return class(&property::named(&name, self.flags.ignores_case).ok_or_else(unknown)?);
            }
            't' => Some(0x09),
            'n' => Some(0x0a),
            'f' => Some(0x0c),
            'r' => Some(0x0d),
            'a' => Some(0x07),
            'e' => Some(0x1b),
            'c' => self.next().map(|c| u32::from(c) ^ 0x40),
            '0' => [3, 2, 1].into_iter().find_map(|digits| self.number(digits, 8, 0o377)),
            'x' if self.take("{") => u32::from_str_radix(self.take_until('}')?, 16).ok(),
            'x' => self.number(2, 16, 0xff),
            'u' => self.number(4, 16, 0xffff),
            _ if letter.is_ascii_alphanumeric() => {
                return Err(format!("\\{letter}, which spool lacks in that place"));
            }
            _ => Some(letter.into()),
        };
        let invalid = || format!("a \\{letter} that names no whole character; \\x{{...}} names any");
        number.and_then(char::from_u32).map(Escaped::Character).ok_or_else(invalid)
    }

    fn number(&mut self, digits: usize, radix: u32, most: u32) -> Option<u32> {
        let (text, rest) = self.rest.split_at_checked(digits)?;
        let number = text.chars().try_fold(0, |number, c| Some(number * radix + c.to_digit(radix)?));
        number.filter(|number| *number <= most).inspect(|_| self.rest = rest)
    }
}
