//! A selector's grammar, by recursive descent.

use super::lexer::{Token, tokens};
use super::like::Pattern;
use super::{Arithmetic, Dialect, Expression, Field, Literal, SyntaxError};
use crate::limits::SELECTOR_DEPTH_MAX;

const KEYWORDS: [&str; 8] = ["AND", "OR", "NOT", "BETWEEN", "LIKE", "IN", "IS", "ESCAPE"];

type Parsed<T = Expression> = Result<T, SyntaxError>;

struct Parser<'a> {
    /// The tokens that are left, the next one last.
    tokens: Vec<(usize, Token<'a>)>,
    dialect: Dialect,
    depth: usize,
}

pub(super) fn parse(text: &str, dialect: Dialect) -> Parsed {
    let mut parser = Parser { tokens: tokens(text, dialect)?, dialect, depth: 0 };
    parser.tokens.reverse();
    let at = parser.offset();
    let root = parser.any()?;
    parser.expect(&Token::End, "an operator, or the end")?;
    condition(at, root)
}

/// Refuses what can never be true or false.
fn condition(at: usize, expression: Expression) -> Parsed {
    match expression {
        Expression::Literal(Literal::Integer(_) | Literal::Float(_) | Literal::Text(_))
        | Expression::Calculate(..)
        | Expression::Now => Err(SyntaxError(at, "expected a condition, and not a value".into())),
        other => Ok(other),
    }
}

/// Refuses what can never be a number.
fn number(at: usize, expression: Expression) -> Parsed {
    match expression {
        Expression::Literal(Literal::Integer(_) | Literal::Float(_) | Literal::Null)
        | Expression::Field(_)
        | Expression::Calculate(..)
        | Expression::Now => Ok(expression),
        _ => Err(SyntaxError(at, "expected a number".into())),
    }
}

impl<'a> Parser<'a> {
    fn offset(&self) -> usize {
        self.tokens.last().map_or(0, |(at, _)| *at)
    }

    fn peek(&self) -> &Token<'a> {
        self.tokens.last().map_or(&Token::End, |(_, token)| token)
    }

    fn take_if(&mut self, is_wanted: impl Fn(&Token) -> bool) -> bool {
        self.tokens.pop_if(|(_, token)| is_wanted(token)).is_some()
    }

    fn take_word(&mut self, keyword: &str) -> bool {
        self.take_if(|token| matches!(token, Token::Word(word) if word.eq_ignore_ascii_case(keyword)))
    }

    fn expected<T>(&self, what: &str) -> Parsed<T> {
        Err(SyntaxError(self.offset(), format!("expected {what}")))
    }

    fn expect(&mut self, wanted: &Token, what: &str) -> Parsed<()> {
        if self.take_if(|token| token == wanted) { Ok(()) } else { self.expected(what) }
    }

    fn expect_word(&mut self, keyword: &str) -> Parsed<()> {
        if self.take_word(keyword) { Ok(()) } else { self.expected(keyword) }
    }

    fn descend(&mut self) -> Parsed<()> {
        self.depth += 1;
        let too_deep = || SyntaxError(self.offset(), format!("it is nested more than {SELECTOR_DEPTH_MAX} deep"));
        if self.depth > SELECTOR_DEPTH_MAX { Err(too_deep()) } else { Ok(()) }
    }

    fn nested(&mut self, parse: fn(&mut Self) -> Parsed) -> Parsed {
        self.descend()?;
        parse(self).inspect(|_| self.depth -= 1)
    }

    fn any(&mut self) -> Parsed {
        self.joined("OR", Self::all, Expression::Any)
    }

    fn all(&mut self) -> Parsed {
        self.joined("AND", Self::negation, Expression::All)
    }

    fn joined(
        &mut self,
        keyword: &str,
        part: fn(&mut Self) -> Parsed,
        join: fn(Vec<Expression>) -> Expression,
    ) -> Parsed {
        let (at, first) = (self.offset(), part(self)?);
        if !self.take_word(keyword) {
            return Ok(first);
        }
        let mut parts = vec![condition(at, first)?];
        loop {
            parts.push(condition(self.offset(), part(self)?)?);
            if !self.take_word(keyword) {
                return Ok(join(parts));
            }
        }
    }

    fn negation(&mut self) -> Parsed {
        if self.take_word("NOT") {
            return Ok(Expression::Not(condition(self.offset(), self.nested(Self::negation)?)?.into()));
        }
        let (depth, predicate) = (self.depth, self.predicate()?);
        if !matches!(predicate, Expression::Calculate(..)) {
            self.depth = depth;
        }
        Ok(predicate)
    }

    fn predicate(&mut self) -> Parsed {
        let subject = self.sum()?;
        if let Token::Comparison(comparison) = *self.peek() {
            self.tokens.pop();
            return Ok(Expression::Compare(comparison, [subject, self.sum()?].into()));
        }
        let (tests_null, is_negated) = (self.take_word("IS"), self.take_word("NOT"));
        let test = if tests_null {
            self.expect_word("NULL").map(|()| Expression::IsNull(subject.into()))?
        } else if self.take_word("BETWEEN") {
            let low = self.sum()?;
            self.expect_word("AND")?;
            Expression::Between([subject, low, self.sum()?].into())
        } else if self.take_word("IN") {
            Expression::In(subject.into(), self.list()?)
        } else if self.take_word("LIKE") {
            Expression::Like(subject.into(), self.pattern()?)
        } else if is_negated {
            return self.expected("BETWEEN, IN or LIKE");
        } else {
            subject
        };
        Ok(if is_negated { Expression::Not(test.into()) } else { test })
    }

    fn list(&mut self) -> Parsed<Vec<Expression>> {
        self.expect(&Token::Open, "a list in parentheses")?;
        let mut items = vec![self.sum()?];
        while self.take_if(|token| *token == Token::Comma) {
            items.push(self.sum()?);
        }
        self.expect(&Token::Close, "a comma, or the end of the list").map(|()| items)
    }

    fn pattern(&mut self) -> Parsed<Pattern> {
        let (at, text) = (self.offset(), self.string()?);
        let escape = self.take_word("ESCAPE").then(|| self.string()).transpose()?;
        Pattern::new(&text, escape.as_deref()).map_err(|cause| SyntaxError(at, cause.into()))
    }

    fn string(&mut self) -> Parsed<String> {
        let text =
            if let Token::Literal(Literal::Text(bytes)) = self.peek() { str::from_utf8(bytes).ok() } else { None };
        let text = text.map_or_else(|| self.expected("a string in quotes"), |text| Ok(text.to_owned()))?;
        self.tokens.pop();
        Ok(text)
    }

    fn sum(&mut self) -> Parsed {
        self.chain(&[Arithmetic::Add, Arithmetic::Subtract], Self::product)
    }

    fn product(&mut self) -> Parsed {
        self.chain(&[Arithmetic::Multiply, Arithmetic::Divide, Arithmetic::Remainder], Self::signed)
    }

    /// Each operator counts as a level from there to the end of the condition, since it lies above all before it.
    fn chain(&mut self, operators: &[Arithmetic], part: fn(&mut Self) -> Parsed) -> Parsed {
        let (at, mut left) = (self.offset(), part(self)?);
        while let Token::Arithmetic(operator) = *self.peek()
            && operators.contains(&operator)
        {
            self.descend()?;
            self.tokens.pop();
            left = Expression::Calculate(operator, [number(at, left)?, number(self.offset(), part(self)?)?].into());
        }
        Ok(left)
    }

    fn signed(&mut self) -> Parsed {
        let Token::Arithmetic(sign @ (Arithmetic::Add | Arithmetic::Subtract)) = *self.peek() else {
            return self.primary();
        };
        self.tokens.pop();
        Ok(match (sign, number(self.offset(), self.nested(Self::signed)?)?) {
            (Arithmetic::Subtract, Expression::Literal(Literal::Integer(number))) => {
                Expression::Literal(Literal::Integer(number.wrapping_neg()))
            }
            (_, operand) => Expression::Calculate(sign, [Expression::Literal(Literal::Integer(0)), operand].into()),
        })
    }

    fn primary(&mut self) -> Parsed {
        let (at, token) = self.tokens.pop().unwrap_or((0, Token::End));
        let is = |word: &str, keyword| word.eq_ignore_ascii_case(keyword);
        Ok(match token {
            Token::Open => {
                let inner = self.nested(Self::any)?;
                self.expect(&Token::Close, "an operator, or a closing parenthesis").map(|()| inner)?
            }
            Token::Literal(literal) => Expression::Literal(literal),
            Token::Quoted(name) => Expression::Field(Field::Named(name.into())),
            Token::Word(word) if is(word, "TRUE") || is(word, "FALSE") => {
                Expression::Literal(Literal::Bool(is(word, "TRUE")))
            }
            Token::Word(word) if is(word, "NULL") => Expression::Literal(Literal::Null),
            Token::Word(word) if is(word, "UTC") && self.dialect == Dialect::Sql => {
                [Token::Open, Token::Close].iter().try_for_each(|token| self.expect(token, "UTC()"))?;
                Expression::Now
            }
            Token::Word(word) if !KEYWORDS.iter().any(|keyword| is(word, keyword)) => {
                Expression::Field(Field::of(word, self.dialect).map_err(|cause| SyntaxError(at, cause))?)
            }
            _ => return Err(SyntaxError(at, "expected a name or a value".into())),
        })
    }
}
