//! Whether a message matches, in SQL's logic of three values: what is absent is unknown, and only true matches.

use super::{Arithmetic, Comparison, Condition, Dialect, Expression, Fields, Operand};
use crate::limits::SELECTOR_WORK_MAX;
use std::cmp::Ordering;

/// So many bytes of a string are compared for one unit of work.
const BYTES_PER_WORK: usize = 256;

struct Evaluation<'a> {
    fields: &'a Fields<'a>,
    dialect: Dialect,
    work: u64,
}

impl Condition {
    /// Adds to `work` what the evaluation took, in units of about 10 ns. A message that takes too much does not match.
    pub fn matches(&self, fields: &Fields, work: &mut u64) -> bool {
        let mut evaluation = Evaluation { fields, dialect: self.source.dialect, work: 0 };
        let verdict = evaluation.truth(&self.root);
        *work += evaluation.work;
        verdict == Some(true) && evaluation.work <= SELECTOR_WORK_MAX
    }
}

impl<'a> Evaluation<'a> {
    fn truth(&mut self, expression: &'a Expression) -> Option<bool> {
        if let Operand::Bool(value) = self.value(expression) { Some(value) } else { None }
    }

    fn value(&mut self, expression: &'a Expression) -> Operand<'a> {
        self.work += 1;
        let truth = match expression {
            _ if self.work > SELECTOR_WORK_MAX => None,
            Expression::Literal(literal) => return literal.operand(),
            Expression::Field(field) => return self.fields.get(field),
            Expression::Now => return Operand::Integer(self.fields.wall_millis as i64),
            Expression::Calculate(operator, sides) => {
                let [left, right] = sides.each_ref().map(|side| self.value(side));
                return calculate(*operator, left, right, self.dialect).unwrap_or(Operand::Null);
            }
            Expression::Not(inner) => self.truth(inner).map(|value| !value),
            Expression::All(parts) => decide(false, parts.iter().map(|part| self.truth(part))),
            Expression::Any(parts) => decide(true, parts.iter().map(|part| self.truth(part))),
            Expression::Compare(comparison, sides) => {
                let left = self.value(&sides[0]);
                self.compare(left, *comparison, &sides[1])
            }
            Expression::Between(parts) => {
                let ([subject, low, high], bounds) = (&**parts, [Comparison::AtLeast, Comparison::AtMost]);
                let subject = self.value(subject);
                decide(false, bounds.into_iter().zip([low, high]).map(|(how, bound)| self.compare(subject, how, bound)))
            }
            Expression::In(subject, list) => {
                let subject = self.value(subject);
                decide(true, list.iter().map(|item| self.compare(subject, Comparison::Equal, item)))
            }
            Expression::Like(subject, pattern) => match self.value(subject) {
                Operand::Text(text) => pattern.matches(text, &mut self.work),
                Operand::Null => None,
                _ => (self.dialect == Dialect::Jms).then_some(false),
            },
            Expression::IsNull(subject) => Some(matches!(self.value(subject), Operand::Null)),
        };
        truth.map_or(Operand::Null, Operand::Bool)
    }

    fn compare(&mut self, left: Operand, comparison: Comparison, right: &'a Expression) -> Option<bool> {
        use Operand::*;
        let is_of_equality = matches!(comparison, Comparison::Equal | Comparison::Unequal);
        let order = match (left, self.value(right)) {
            (Null, _) | (_, Null) => return None,
            (Integer(left), Integer(right)) => Some(left.cmp(&right)),
            (Bool(left), Bool(right)) if is_of_equality => Some(left.cmp(&right)),
            (Text(left), Text(right)) => {
                self.work += (left.len().min(right.len()) / BYTES_PER_WORK) as u64;
                Some(left.cmp(right))
            }
            (left, right) => match left.as_float().zip(right.as_float()) {
                Some((left, right)) => left.partial_cmp(&right),
                // In JMS, every comparison of unlike types is false.
                None if self.dialect == Dialect::Jms => return Some(false),
                None => None,
            },
        };
        Some(match comparison {
            Comparison::Equal => order.is_some_and(Ordering::is_eq),
            Comparison::Unequal => order.is_none_or(Ordering::is_ne),
            Comparison::Less => order.is_some_and(Ordering::is_lt),
            Comparison::AtMost => order.is_some_and(Ordering::is_le),
            Comparison::Greater => order.is_some_and(Ordering::is_gt),
            Comparison::AtLeast => order.is_some_and(Ordering::is_ge),
        })
    }
}

/// An `OR` if `decisive` is true, and an `AND` if it is false.
fn decide(decisive: bool, parts: impl Iterator<Item = Option<bool>>) -> Option<bool> {
    let mut verdict = Some(!decisive);
    for part in parts {
        if part == Some(decisive) {
            return part;
        }
        verdict = verdict.and(part);
    }
    verdict
}

/// Integers wrap as in Java. Their quotient is whole in JMS, and exact in an SQL filter.
fn calculate(operator: Arithmetic, left: Operand, right: Operand, dialect: Dialect) -> Option<Operand<'static>> {
    if let (Operand::Integer(left), Operand::Integer(right)) = (left, right)
        && (operator, dialect) != (Arithmetic::Divide, Dialect::Sql)
    {
        return Some(Operand::Integer(match operator {
            Arithmetic::Add => left.wrapping_add(right),
            Arithmetic::Subtract => left.wrapping_sub(right),
            Arithmetic::Multiply => left.wrapping_mul(right),
            Arithmetic::Divide => left.checked_div(right)?,
            Arithmetic::Remainder => left.checked_rem(right)?,
        }));
    }
    let (left, right) = left.as_float().zip(right.as_float())?;
    Some(Operand::Float(match operator {
        Arithmetic::Add => left + right,
        Arithmetic::Subtract => left - right,
        Arithmetic::Multiply => left * right,
        Arithmetic::Divide if right != 0.0 => left / right,
        Arithmetic::Divide | Arithmetic::Remainder => return None,
    }))
}
