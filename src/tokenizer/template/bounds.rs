//! Bounds on a template's time and memory, beyond those of minijinja's fuel.
//!
//! Fuel pays for instructions and for the memory that they take. But a list that holds another one twice takes
//! little memory, and sixty such levels print or compare forever; a namespace that holds itself overflows the
//! stack. So each instruction that computes a value is followed by a check, which pays for all that the value holds.

use std::time::{Duration, Instant};

use indexmap::IndexMap;
use minijinja::machinery::{self, Instruction, Instructions, Token};
use minijinja::value::ValueKind;
use minijinja::{AutoEscape, Environment, Error, ErrorKind, State, Value};

use super::invalid;

/// A unit of fuel pays for one instruction, or for so many bytes.
pub const BYTES_PER_FUEL: usize = 64;
const BYTES_PER_ITEM: usize = 8;
const MAX_DEPTH: usize = 128;
/// Compiling an expression takes time by the square of its length.
const MAX_TOKENS_IN_TAG: usize = 4096;
/// Fuel nearly always ends first. Only comparing large values over and over is cheaper than it is slow.
const MAX_TIME: Duration = Duration::from_secs(10);
const NAME: &str = "chat_template";

pub fn render(
    mut environment: Environment,
    source: &str,
    variables: Value,
    fuel: usize,
) -> Result<String, Error> {
    check_tags(&environment, source)?;
    let deadline = Instant::now() + MAX_TIME;
    environment.set_fuel(Some(fuel as u64));
    for (name, level) in [("$computed", 0), ("$stored", 1)] {
        environment.add_filter(name, move |state: &State, value: &Value| {
            match Instant::now() < deadline {
                true => checked(state, value, level),
                false => Err(ErrorKind::OutOfFuel.into()),
            }
        });
    }
    let template = environment.template_from_named_str(NAME, source)?;
    let instructions = with_checks(&machinery::get_compiled_template(&template).instructions);
    let (mut text, blocks) = (String::new(), Default::default());
    let out = &mut machinery::make_string_output(&mut text);
    machinery::eval(&environment, &instructions, variables, &blocks, out, AutoEscape::None)?;
    Ok(text)
}

fn check_tags(environment: &Environment, source: &str) -> Result<(), Error> {
    let mut count = 0;
    for (token, _) in
        machinery::tokenize(source, false, environment.syntax().clone()).map_while(Result::ok)
    {
        count =
            if matches!(token, Token::BlockStart | Token::VariableStart) { 0 } else { count + 1 };
        if count > MAX_TOKENS_IN_TAG {
            return Err(invalid(format!("a tag has more than {MAX_TOKENS_IN_TAG} tokens")));
        }
    }
    Ok(())
}

fn with_checks<'a>(plain: &Instructions<'a>) -> Instructions<'a> {
    use Instruction::*;
    let check = |name| ApplyFilter(name, Some(1), u8::MAX);
    let (mut all, mut places) = (Instructions::new(NAME, plain.source()), Vec::new());
    for (index, instruction) in
        (0..).map_while(|index| plain.get(index).map(|own| (index, own.clone())))
    {
        let steps = match instruction {
            SetAttr(_) => vec![Swap, check("$stored"), Swap, instruction],
            BuildList(_)
            | BuildTuple(_)
            | BuildMap(_)
            | Add
            | Mul
            | StringConcat
            | GetItem
            | Eq
            | Ne
            | Gt
            | Gte
            | Lt
            | Lte
            | In
            | CompareAndPreserve(_)
            | ApplyFilter(..)
            | PerformTest(..)
            | CallFunction(..)
            | CallMethod(..)
            | CallObject(_) => vec![instruction, check("$computed")],
            _ => vec![instruction],
        };
        let line = plain.get_line(index).unwrap_or(0) as u16;
        let first = steps.into_iter().map(|step| all.add_with_line(step, line)).min();
        places.extend(first);
    }
    let end = all.add(EmitRaw(""));
    for index in 0..end {
        if let Some(
            Iterate(target)
            | Jump(target)
            | JumpIfFalse(target)
            | JumpIfFalseOrPop(target)
            | JumpIfTrueOrPop(target)
            | BuildMacro(_, target, _),
        ) = all.get_mut(index)
        {
            *target = places.get(*target as usize).copied().unwrap_or(end);
        }
    }
    all
}

/// A lazy sequence becomes a list, since it may be a view of a namespace.
fn checked(state: &State, value: &Value, level: usize) -> Result<Value, Error> {
    let mut meter = Meter { state, bytes: 0 };
    let value = match value.kind() {
        ValueKind::Iterable => {
            let items = value.try_iter()?.map(|item| meter.pay(size_of::<Value>()).map(|()| item));
            items.collect::<Result<Vec<_>, _>>()?.into()
        }
        _ => value.clone(),
    };
    meter.pay_for(&value, level).map(|()| value)
}

struct Meter<'a, 'b, 'c> {
    state: &'a State<'b, 'c>,
    /// What is still to be paid for.
    bytes: usize,
}

impl Meter<'_, '_, '_> {
    fn pay(&mut self, bytes: usize) -> Result<(), Error> {
        let owed = self.bytes + bytes;
        self.bytes = owed % BYTES_PER_FUEL;
        self.state.consume_fuel((owed / BYTES_PER_FUEL) as u64)
    }

    /// `level` counts the containers around the value.
    fn pay_for(&mut self, value: &Value, level: usize) -> Result<(), Error> {
        if level > MAX_DEPTH {
            return Err(invalid(format!("a value is nested more than {MAX_DEPTH} deep")));
        }
        if level > 0 {
            self.pay(BYTES_PER_ITEM + value.as_str().map_or(0, str::len))?;
        }
        match value.kind() {
            ValueKind::Seq | ValueKind::Iterable => {
                value.try_iter()?.try_for_each(|item| self.pay_for(&item, level + 1))
            }
            ValueKind::Map
                if level > 0 && value.downcast_object_ref::<IndexMap<Value, Value>>().is_none() =>
            {
                Err(invalid("a namespace, loop or macro cannot be put into another value".into()))
            }
            ValueKind::Map => value.try_iter()?.try_for_each(|key| {
                self.pay_for(&key, level + 1)?;
                self.pay_for(&value.get_item(&key)?, level + 1)
            }),
            _ => Ok(()),
        }
    }
}
