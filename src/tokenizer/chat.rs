//! Encodes a conversation through its template, so that only the template's own text gives control tokens.
//!
//! Before the template sees the messages, each control token that they spell gets a stand-in for its first
//! character. The stand-ins are taken back once the control tokens of the result have been found. A template
//! may also join pieces of text that spell a control token only together. So it is rendered a second time, with
//! stand-ins for every character that begins or ends one, and if that gives other control tokens, it counts.

use std::collections::{BTreeMap, HashMap, HashSet};

use minijinja::Value;
use minijinja::value::ValueKind;
use tokenizers::{OffsetReferential, OffsetType, PreTokenizedString};

use super::{Tokenizer, attempt, narrow_ids, template};
use crate::base::{ErrorKind, Result, ensure, error};
use crate::io::json;

/// How the text ends.
#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    ReplyOpening,
    LastMessage,
    /// Within the last message, for the model to go on with.
    OpenMessage,
}

pub struct ChatOptions<'a> {
    pub ending: Ending,
    pub template: Option<&'a str>,
    /// A JSON object.
    pub variables: Option<&'a str>,
}

type Variables = BTreeMap<String, Value>;

/// Characters for private use that the conversation does not have.
struct StandIns {
    taken: HashSet<char>,
    of: HashMap<char, char>,
    /// Marks the end of an open message.
    end: char,
}

impl StandIns {
    fn new(texts: &[&str]) -> Result<Self> {
        let taken = texts.iter().flat_map(|own| own.chars()).filter(|&own| own >= FIRST_PRIVATE);
        let mut all = Self { taken: taken.collect(), of: HashMap::new(), end: FIRST_PRIVATE };
        all.end = all.unused()?;
        Ok(all)
    }

    fn unused(&mut self) -> Result<char> {
        (FIRST_PRIVATE..=char::MAX).find(|&own| self.taken.insert(own)).ok_or_else(|| {
            error!(Data, "the conversation contains every Unicode private-use character, but one must be unused")
        })
    }

    fn for_character(&mut self, original: char) -> Result<char> {
        if !self.of.contains_key(&original) {
            let stand_in = self.unused()?;
            self.of.insert(original, stand_in);
        }
        Ok(self.of[&original])
    }
}

const FIRST_PRIVATE: char = '\u{F0000}';

impl Tokenizer {
    /// `messages` are roles and contents.
    pub fn encode_chat(&self, messages: &[[&str; 2]], options: &ChatOptions) -> Result<Vec<i32>> {
        let (given, size) = variables_of(messages, options)?;
        let source = match options.template {
            Some(source) => source.to_owned(),
            None => self.own_template(&given)?,
        };
        let mut stand_ins = StandIns::new(&[&source, &Value::from(given.clone()).to_string()])?;
        let mut render = |suspect: &HashSet<char>| {
            let mut variables: Variables = (self.files.special_tokens()?.into_iter())
                .map(|(role, text)| (role, text.into()))
                .chain(["tools", "documents"].map(|name| (name.into(), Value::from(()))))
                .collect();
            for (name, value) in &given {
                variables.insert(name.clone(), self.disguise(value, suspect, &mut stand_ins)?);
            }
            render_to_ending(&source, variables, size, options.ending, stand_ins.end)
        };
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        let controls = added.values().filter(|own| own.special).map(|own| own.content.chars());
        let edges = controls.flat_map(|mut own| [own.next(), own.next_back()]).flatten().collect();
        let texts = [render(&HashSet::new())?, render(&edges)?];

        let originals: HashMap<char, char> = stand_ins.of.iter().map(|(&a, &b)| (b, a)).collect();
        let encoding = attempt(ErrorKind::Data, texts[0].len().max(texts[1].len()), || {
            let [usual, strict] = texts.each_ref().map(|text| self.find_added(text));
            let ids = |words| self.controls_in(words).map(|(id, _)| id);
            let (text, mut words) =
                if ids(&usual).eq(ids(&strict)) { (&texts[0], usual) } else { (&texts[1], strict) };
            words.normalize(|part| {
                part.map(|own| originals.get(&own).copied().unwrap_or(own));
                Ok(())
            })?;
            self.tokenize(text, words, 0, false)
        })?;
        narrow_ids(&encoding)
    }

    fn own_template(&self, variables: &Variables) -> Result<String> {
        let has_tools = variables.get("tools").is_some_and(|tools| !tools.is_none());
        self.files.chat_template(if has_tools { "tool_use" } else { "default" })?.ok_or_else(|| {
            error!(
                NotFound,
                "the tokenizer has no chat template. Load it from the folder or the GGUF file of a model that was tuned for chat, or give chat_template"
            )
        })
    }

    fn find_added(&self, text: &str) -> PreTokenizedString {
        self.inner.get_added_vocabulary().extract_and_normalize(self.inner.get_normalizer(), text)
    }

    /// The id of each control token, and its bytes in the text.
    fn controls_in(
        &self,
        words: &PreTokenizedString,
    ) -> impl Iterator<Item = (u32, (usize, usize))> {
        let splits = words.get_splits(OffsetReferential::Original, OffsetType::Byte).into_iter();
        splits
            .filter_map(|(_, bytes, tokens)| Some((tokens.as_ref()?.first()?.id, bytes)))
            .filter(|(id, _)| self.control_tokens.contains(id))
    }

    /// Puts stand-ins into all strings of a value: for the suspect characters, and into control tokens.
    fn disguise(
        &self,
        value: &Value,
        suspect: &HashSet<char>,
        stand_ins: &mut StandIns,
    ) -> Result<Value> {
        let mut inner = |value: &Value| self.disguise(value, suspect, stand_ins);
        let items = || value.try_iter().into_iter().flatten();
        match (value.as_str(), value.kind()) {
            (Some(text), _) => self.disguise_text(text, suspect, stand_ins).map(Value::from),
            (_, ValueKind::Seq) => {
                items().map(|item| inner(&item)).collect::<Result<Vec<_>>>().map(Value::from)
            }
            (_, ValueKind::Map) => items()
                .map(|key| Ok((inner(&key)?, inner(&value.get_item(&key).unwrap_or_default())?)))
                .collect::<Result<Vec<_>>>()
                .map(Value::from_pairs),
            _ => Ok(value.clone()),
        }
    }

    fn disguise_text(
        &self,
        text: &str,
        suspect: &HashSet<char>,
        stand_ins: &mut StandIns,
    ) -> Result<String> {
        // A control token may take the spaces before it along.
        let first_of = |(start, end): (usize, usize)| end - text[start..end].trim_start().len();
        let starts: HashSet<usize> = attempt(ErrorKind::Data, text.len(), || {
            Ok(self.controls_in(&self.find_added(text)).map(|(_, bytes)| first_of(bytes)).collect())
        })?;
        // Names of roles and fields must stay as the template knows them.
        let is_name = text.chars().all(|own| own.is_ascii_lowercase() || own == '_');
        let disguised = text.char_indices().map(|(start, own)| {
            match starts.contains(&start) || suspect.contains(&own) && !is_name {
                true => stand_ins.for_character(own),
                false => Ok(own),
            }
        });
        disguised.collect()
    }
}

/// The caller's variables with the messages among them, and about their size as JSON.
fn variables_of(messages: &[[&str; 2]], options: &ChatOptions) -> Result<(Variables, usize)> {
    let text = options.variables.unwrap_or("{}");
    let mut variables: Variables = json::parse("the JSON of variables", text.as_bytes())?;
    let size = text.len() + messages.iter().flatten().map(|own| own.len() + 16).sum::<usize>();
    crate::base::check_free_memory(size.saturating_mul(super::WORKING_BYTES))?;
    if !messages.is_empty() {
        let list = messages
            .iter()
            .map(|&[role, content]| Value::from_pairs([("role", role), ("content", content)]));
        let earlier = variables.insert("messages".into(), list.collect::<Vec<_>>().into());
        ensure!(
            earlier.is_none(),
            Argument,
            "messages are given both in the arrays and in variables, expected only one of the two"
        );
    }
    let list = variables.get("messages").filter(|own| own.kind() == ValueKind::Seq);
    let list: Vec<Value> = list.and_then(|own| own.try_iter().ok()).into_iter().flatten().collect();
    ensure!(!list.is_empty(), Argument, "the conversation is empty, expected at least one message");
    for (index, message) in list.iter().enumerate() {
        let has = |name| message.get_attr(name).is_ok_and(|own| !own.is_undefined());
        ensure!(has("role"), Argument, "message {index} has no role");
        ensure!(has("content") || has("tool_calls"), Argument, "message {index} has no content");
    }
    Ok((variables, size))
}

fn render_to_ending(
    source: &str,
    mut variables: Variables,
    size: usize,
    ending: Ending,
    mark: char,
) -> Result<String> {
    variables.insert("add_generation_prompt".into(), (ending == Ending::ReplyOpening).into());
    if ending != Ending::OpenMessage {
        return template::render(source, variables.into(), size);
    }
    let mut messages: Vec<Value> = variables["messages"].try_iter().into_iter().flatten().collect();
    let last = messages.pop().expect("there is a message");
    let fields = last.try_iter().into_iter().flatten().map(|key| {
        let value = last.get_item(&key).unwrap_or_default();
        match value.as_str().filter(|_| key.as_str() == Some("content")) {
            Some(content) => (key, format!("{content}{mark} ").into()),
            None => (key, value),
        }
    });
    messages.push(Value::from_pairs(fields));
    variables.insert("messages".into(), messages.into());
    let text = template::render(source, variables.into(), size)?;
    let (open, rest) = text.rsplit_once(mark).ok_or_else(|| {
        error!(
            Data,
            "the chat template leaves out the text of the last message, so it cannot be continued"
        )
    })?;
    // A template that has trimmed the space after the mark would have trimmed the message.
    Ok(if rest.starts_with(' ') { open } else { open.trim_end() }.to_owned())
}
