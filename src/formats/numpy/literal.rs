//! The Python literals that a header is made of. Nothing is evaluated.
//!
//! The crates for this reject Python 2's `3L`, and recurse without a limit.

/// Records nest, though never nearly so deep.
const MAX_DEPTH: usize = 64;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Literal<'a> {
    None,
    Bool(bool),
    Integer(i128),
    /// With its escapes as they were written. No key or numeric dtype has one.
    Text(&'a [u8]),
    Tuple(Vec<Self>),
    List(Vec<Self>),
    Dict(Vec<(Self, Self)>),
}

pub(super) fn parse(text: &[u8]) -> Result<Literal<'_>, String> {
    let mut parser = Parser { rest: text };
    let literal = parser.value(0).filter(|_| parser.rest.trim_ascii_start().is_empty());
    literal.ok_or_else(|| {
        let at = text.len() - parser.rest.len();
        format!("it is no plain Python literal, or nests deeper than {MAX_DEPTH}, at byte {at}")
    })
}

struct Parser<'a> {
    rest: &'a [u8],
}

impl<'a> Parser<'a> {
    fn value(&mut self, depth: usize) -> Option<Literal<'a>> {
        let inner = |parser: &mut Self| parser.value(depth + 1);
        Some(if depth > MAX_DEPTH {
            return None;
        } else if self.eat(b"{") {
            let pair = |parser: &mut Self| {
                let key = inner(parser).filter(|_| parser.eat(b":"))?;
                Some((key, inner(parser)?))
            };
            Literal::Dict(self.items(b"}", pair)?.0)
        } else if self.eat(b"[") {
            Literal::List(self.items(b"]", inner)?.0)
        } else if self.eat(b"(") {
            match self.items(b")", inner)? {
                (mut items, false) if items.len() == 1 => items.pop()?,
                (items, _) => Literal::Tuple(items),
            }
        } else if self.eat(b"None") {
            Literal::None
        } else if self.eat(b"True") {
            Literal::Bool(true)
        } else if self.eat(b"False") {
            Literal::Bool(false)
        } else {
            self.text().or_else(|| self.integer())?
        })
    }

    /// The items up to `close`, and whether a comma followed the last.
    fn items<T>(
        &mut self,
        close: &[u8],
        item: impl Fn(&mut Self) -> Option<T>,
    ) -> Option<(Vec<T>, bool)> {
        let mut items = Vec::new();
        let mut has_comma = true;
        while !self.eat(close) {
            items.push(has_comma.then(|| item(self))??);
            has_comma = self.eat(b",");
        }
        Some((items, has_comma))
    }

    fn text(&mut self) -> Option<Literal<'a>> {
        let ([b'u' | b'b', rest @ ..] | rest) = self.rest;
        let (&quote @ (b'\'' | b'"'), rest) = rest.split_first()? else { return None };
        let mut len = 0;
        while *rest.get(len)? != quote {
            len += if rest[len] == b'\\' { 2 } else { 1 };
        }
        self.rest = &rest[len + 1..];
        Some(Literal::Text(&rest[..len]))
    }

    fn integer(&mut self) -> Option<Literal<'a>> {
        let len =
            self.rest.iter().take_while(|&&byte| byte == b'-' || byte.is_ascii_digit()).count();
        let (digits, rest) = self.rest.split_at(len);
        // A leading zero is octal in Python 2, and an error in Python 3.
        if matches!(digits, [b'0', _, ..]) {
            return None;
        }
        let value = str::from_utf8(digits).ok()?.parse().ok()?;
        self.rest = rest.strip_prefix(b"L").unwrap_or(rest);
        Some(Literal::Integer(value))
    }

    fn eat(&mut self, token: &[u8]) -> bool {
        self.rest = self.rest.trim_ascii_start();
        self.rest.strip_prefix(token).map(|rest| self.rest = rest).is_some()
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn literals() -> impl Strategy<Value = Literal<'static>> {
        let texts = [&b""[..], b"<f4", br"it\'s", br"\\", b"(,]:", "é".as_bytes()];
        let leaves = prop_oneof![
            Just(Literal::None),
            any::<bool>().prop_map(Literal::Bool),
            any::<i128>().prop_map(Literal::Integer),
            prop::sample::select(texts.to_vec()).prop_map(Literal::Text),
        ];
        leaves.prop_recursive(5, 40, 4, |inner| {
            prop_oneof![
                vec(inner.clone(), 0..4).prop_map(Literal::Tuple),
                vec(inner.clone(), 0..4).prop_map(Literal::List),
                vec((inner.clone(), inner), 0..4).prop_map(Literal::Dict),
            ]
        })
    }

    /// As Python 3 prints it, or in an old and loose style.
    fn print(literal: &Literal<'_>, is_old: bool) -> String {
        let print = |inner| print(inner, is_old);
        let join = |items: Vec<String>, needs_comma: bool| {
            let comma = if needs_comma || (is_old && !items.is_empty()) { "," } else { "" };
            items.join(if is_old { " ,\n\t" } else { ", " }) + comma
        };
        match literal {
            Literal::None => "None".into(),
            Literal::Bool(value) => if *value { "True" } else { "False" }.into(),
            Literal::Integer(value) => format!("{value}{}", if is_old { "L" } else { "" }),
            Literal::Text(text) if is_old => format!("u\"{}\"", str::from_utf8(text).unwrap()),
            Literal::Text(text) => format!("'{}'", str::from_utf8(text).unwrap()),
            Literal::Tuple(items) => {
                format!("({})", join(items.iter().map(print).collect(), items.len() == 1))
            }
            Literal::List(items) => format!("[{}]", join(items.iter().map(print).collect(), false)),
            Literal::Dict(pairs) => {
                let pair =
                    pairs.iter().map(|(key, value)| format!("{}: {}", print(key), print(value)));
                format!("{{{}}}", join(pair.collect(), false))
            }
        }
    }

    proptest! {
        #[test]
        fn what_is_printed_parses_back_and_no_part_of_it_does(literal in literals(), is_old: bool) {
            let literal = Literal::List(vec![literal]);
            let text = print(&literal, is_old);
            prop_assert_eq!(parse(text.as_bytes()), Ok(literal));
            prop_assert!((0..text.len()).all(|len| parse(&text.as_bytes()[..len]).is_err()));
        }
    }

    #[test]
    fn code_and_deep_nesting_are_refused() {
        let deep = "(".repeat(100_000);
        for text in ["__import__('os')", "1+1", "(1 2)", "(,)", "{1}", "010", "1.5", "'a' x", &deep]
        {
            assert!(parse(text.as_bytes()).is_err(), "{text}");
        }
        assert_eq!(parse(b"(3)"), Ok(Literal::Integer(3)));
    }
}
