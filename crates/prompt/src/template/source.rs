//! Changes to a template's text that make it mean here what it means to `transformers`.

use minijinja::machinery::{Token, tokenize};
use minijinja::syntax::SyntaxConfig;
use minijinja::{Error, ErrorKind};

/// Bounds how deep an expression can be, by its names, operators and brackets. A long one in
/// a real template has about a hundred.
const MAX_NESTING_TOKENS_PER_TAG: usize = 500;

/// The parser recurses once for each open `if` and each of its `elif`s, and does not count the
/// latter. This many fit a 2 MiB stack in any build. Real templates have up to about twenty.
const MAX_OPEN_BRANCHES: usize = 100;

pub(super) struct Adapted {
    pub(super) text: String,
    pub(super) has_generation_block: bool,
}

/// Jinja reads any line ending as a newline, and `generation` blocks only mark text for training.
pub(super) fn adapt(text: &str, syntax: &SyntaxConfig) -> Result<Adapted, Error> {
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let mut adapted = String::with_capacity(text.len());
    let (mut copied, mut opens_block, mut tag_tokens) = (0, false, 0);
    // For each open `if`, how many branches it has had so far.
    let mut branches: Vec<usize> = Vec::new();
    for token in tokenize(&text, false, syntax.clone()) {
        let (token, span) = token?;
        match token {
            Token::BlockEnd | Token::VariableEnd => tag_tokens = 0,
            // A table of constants can be long without being deep.
            Token::Str(_) | Token::String(_) | Token::Int(_) | Token::Comma | Token::Colon => {}
            _ => tag_tokens += 1,
        }
        if tag_tokens > MAX_NESTING_TOKENS_PER_TAG {
            return Err(Error::new(ErrorKind::SyntaxError, "an expression is too long"));
        }
        match (&token, branches.last_mut()) {
            (Token::Ident("if"), _) if opens_block => branches.push(1),
            (Token::Ident("elif"), Some(count)) if opens_block => *count += 1,
            (Token::Ident("endif"), _) if opens_block => drop(branches.pop()),
            _ => {}
        }
        if branches.iter().sum::<usize>() > MAX_OPEN_BRANCHES {
            return Err(Error::new(ErrorKind::SyntaxError, "it has too many branches"));
        }
        let replacement = match token {
            Token::Ident("generation") if opens_block => Some("with"),
            Token::Ident("endgeneration") if opens_block => Some("endwith"),
            _ => None,
        };
        if let Some(replacement) = replacement {
            adapted.extend([&text[copied..span.start_offset as usize], replacement]);
            copied = span.end_offset as usize;
        }
        opens_block = matches!(token, Token::BlockStart);
    }
    Ok(Adapted { text: adapted + &text[copied..], has_generation_block: copied > 0 })
}
