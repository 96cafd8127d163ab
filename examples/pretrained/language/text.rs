//! A language model's tokenizer and chat template, from Hugging Face's files or a GGUF file's metadata.

use super::{hub, json};
use serde_json::{Value, json};
use sporecast::{Error, Result, io::Metadata};
use std::collections::BTreeMap;
use tokenizers::Tokenizer;

pub struct Text {
    pub tokenizer: Tokenizer,
    /// The tokens that end a reply.
    pub stop_tokens: Vec<u32>,
    template: Option<String>,
    /// The texts of the first and the last token of a sequence.
    marks: [String; 2],
}

impl Text {
    pub fn from_hugging_face(model: &str) -> Result<Self> {
        let tokenizer = Tokenizer::from_file(hub::file(model, "tokenizer.json")?).map_err(Error::other)?;
        let config = json(model, "tokenizer_config.json")?;
        let mark = |name| config[name].as_str().or(config[name]["content"].as_str()).unwrap_or_default().to_owned();
        let own_file = || std::fs::read_to_string(hub::file(model, "chat_template.jinja").ok()?).ok();
        let template = config["chat_template"].as_str().map(String::from).or_else(own_file);
        let others = json(model, "generation_config.json").unwrap_or_default()["eos_token_id"].take();
        let others = others.as_array().cloned().unwrap_or(vec![others]).into_iter().filter_map(|id| id.as_u64());
        let stop_tokens = others.map(|id| id as u32).chain(tokenizer.token_to_id(&mark("eos_token"))).collect();
        Ok(Self { tokenizer, stop_tokens, template, marks: ["bos_token", "eos_token"].map(mark) })
    }

    /// For the byte-level tokenizers of GPT-2, SmolLM, Llama 3 and Qwen.
    pub fn from_gguf(metadata: &BTreeMap<String, Metadata>) -> Result<Self> {
        let value = |name: &str| metadata.get(&format!("tokenizer.ggml.{name}"));
        let (text, list) =
            (|name| value(name)?.as_str(), |name| value(name).and_then(Metadata::as_array).unwrap_or_default());
        let bytes = |is_split| json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": is_split});
        let words = |digits: &str| {
            let (head, tail) = (
                r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+",
                r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
            );
            json!({"type": "Split", "pattern": {"Regex": format!("{head}|{digits}|{tail}")}, "behavior": "Isolated", "invert": false})
        };
        let (kind, splitting) = (text("model").unwrap_or("missing"), text("pre").unwrap_or("unnamed"));
        let splits = match (kind, splitting) {
            ("gpt2", "gpt-2") => vec![bytes(true)],
            ("gpt2", "smollm") => vec![json!({"type": "Digits", "individual_digits": true}), bytes(true)],
            ("gpt2", "llama-bpe") => vec![words(r"\p{N}{1,3}"), bytes(false)],
            ("gpt2", "qwen2") => vec![words(r"\p{N}"), bytes(false)],
            _ => {
                return Err(Error::other(format!(
                    "the file's tokenizer is {kind} ({splitting}); name the model's own with --tokenizer"
                )));
            }
        };
        let [tokens, merges] = ["tokens", "merges"]
            .map(|name| Vec::from_iter(list(name).iter().map(|entry| entry.as_str().unwrap_or_default())));
        // Of GGUF's types of token, 3 is a control token and 4 one that was added.
        let added = tokens.iter().zip(list("token_type")).enumerate().filter_map(|(id, (token, kind))| {
            let is_control = kind.as_usize().filter(|kind| [3, 4].contains(kind))? == 3;
            Some(json!({"id": id, "content": token, "special": is_control, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false}))
        });
        let description = json!({
            "added_tokens": Value::from_iter(added),
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": splits},
            "decoder": bytes(true),
            "model": {"type": "BPE", "vocab": BTreeMap::from_iter(tokens.iter().zip(0..)), "merges": merges, "ignore_merges": splitting == "llama-bpe"},
        });
        let id = |name: &str| value(&format!("{name}_token_id"))?.as_usize();
        let ends = ["<|eot_id|>", "<|im_end|>"].map(|end| tokens.iter().position(|token| *token == end));
        Ok(Self {
            tokenizer: description.to_string().parse().map_err(Error::other)?,
            stop_tokens: ["eos", "eot", "eom"].map(id).into_iter().chain(ends).flatten().map(|id| id as u32).collect(),
            template: metadata.get("tokenizer.chat_template").and_then(Metadata::as_str).map(String::from),
            marks: ["bos", "eos"]
                .map(|name| id(name).and_then(|id| tokens.get(id)).copied().unwrap_or_default().into()),
        })
    }

    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.tokenizer.encode(text, false).map_err(Error::other)?.get_ids().into())
    }

    /// The tokens after which the model replies to a conversation, in which the user and it take turns.
    pub fn prompt(&self, turns: &[String]) -> Result<Vec<u32>> {
        let template = self
            .template
            .as_ref()
            .ok_or_else(|| Error::other("the model has no chat template; choose one that was tuned to chat"))?;
        let mut jinja = minijinja::Environment::new();
        jinja.set_trim_blocks(true);
        jinja.set_lstrip_blocks(true);
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        jinja.add_function("raise_exception", |text: String| {
            Err::<(), _>(minijinja::Error::new(minijinja::ErrorKind::InvalidOperation, text))
        });
        let roles = ["user", "assistant"].into_iter().cycle();
        let messages =
            Value::from_iter(roles.zip(turns).map(|(role, turn)| json!({"role": role, "content": self.defused(turn)})));
        let values = json!({"messages": messages, "add_generation_prompt": true, "bos_token": self.marks[0], "eos_token": self.marks[1]});
        self.encode(&jinja.render_str(template, values).map_err(Error::other)?)
    }

    /// A user who types a control token gets no control token: a word joiner goes after its first character.
    fn defused(&self, turn: &str) -> String {
        let controls = self.tokenizer.get_added_tokens_decoder().into_values().filter(|token| token.special);
        controls.fold(turn.into(), |turn, token| {
            let (first, rest) = token.content.split_at(token.content.chars().next().map_or(0, char::len_utf8));
            turn.replace(&token.content, &format!("{first}\u{2060}{rest}"))
        })
    }
}
