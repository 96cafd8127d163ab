//! What a call brings: the words that must be equal for a graph to serve it, its sizes, and the graph's inputs.

use super::call::Request;
use super::capture::Ending;
use crate::backend::Device;
pub(super) use crate::cell::state::Input;
use crate::cell::state::{self, Snapshot};
use crate::cell::{FlagWord, Item, Parameter, walk, walk_with_paths};
use crate::ir::Literal;
use crate::ops::precision::scope_word;
use crate::shape::guards::example;
use crate::tensor::trace::Recorded;
use crate::tensor::{Tensor, tape};
use rustc_hash::FxHashMap;
use std::cell::Cell;
use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::Arc;

thread_local! {
    /// The lists keep their capacity from call to call.
    static SPARE: Cell<Option<Box<Lists>>> = const { Cell::new(None) };
}

/// Threads that share a model all count references to its parameters, and for one this small that takes longer than
/// its kernels. So each thread holds on to such parameters from one call to the next.
const MAX_BYTES_HELD: usize = 256 << 10;

#[derive(Default)]
pub(super) struct Lists {
    pub words: Vec<u64>,
    /// Every axis of every tensor that is not a parameter: the values of the symbols.
    pub sizes: Vec<i64>,
    /// Those and the late symbols, as far as a run has bound them.
    pub found: Vec<i64>,
    pub inputs: Vec<Input>,
    /// How many of those are among the arguments. The code has found the others.
    pub given: usize,
    pub constants: Vec<(Tensor, Arc<Literal>)>,
    /// Memory for the call's transaction.
    snapshot: Snapshot,
    /// Whether plain data is among the words. A call that is checked needs none: the check sees all that comes of it.
    has_plain_data: bool,
    /// Otherwise a hash of it, which tells the likeliest path.
    pub plain_data: u64,
    /// Whether every tensor has elements that a graph can take.
    pub is_sound: bool,
    /// The latest tape that any input was computed for.
    pub mark: u64,
    /// The inputs that the gradient call around this one tracks.
    pub tracked: Vec<usize>,
    /// The input for the identity of each parameter and of each tensor.
    seen: FxHashMap<usize, usize>,
    /// The last call's inputs that are parameters, in reverse, and the count of commits from before they were read.
    held: Vec<Input>,
    commits: u64,
    /// Those of this call's parameters; more than can be held if its inputs may not be their present values.
    bytes: usize,
}

pub(super) struct Key(Option<Box<Lists>>);

/// What the report calls the parts of a key.
#[derive(Default)]
pub(super) struct Labels {
    pub symbols: Vec<String>,
    /// The path of each item, after the number of words that come before it.
    pub words: Vec<(usize, String)>,
}

/// Adds all that is hashed to a key.
struct Words<'a>(&'a mut Vec<u64>);

impl Hasher for Words<'_> {
    fn finish(&self) -> u64 {
        0
    }

    #[inline(never)]
    fn write(&mut self, bytes: &[u8]) {
        self.0.extend(bytes.chunks(8).map(|chunk| chunk.iter().fold(0, |word, &byte| word << 8 | u64::from(byte))));
    }
}

/// The first word of a tensor or a parameter that has not come before. Otherwise it is the number of its input.
const NEW: u64 = u64::MAX;

impl Lists {
    #[inline(always)]
    fn add(&mut self, item: &Item) {
        match *item {
            Item::Word(word) if self.has_plain_data => self.words.push(word),
            Item::Word(word) => {
                self.plain_data = (self.plain_data.rotate_left(5) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15)
            }
            Item::Cell(..) => {}
            _ => self.add_state(item),
        }
    }

    fn add_state(&mut self, item: &Item) {
        match *item {
            Item::Mode(mode) => self.flag(mode.0.load()),
            Item::Settings(settings) => self.flag(settings.0.load()),
            Item::Tensor(tensor) => {
                if !self.repeats(tensor.identity()) {
                    self.input(Input { tensor: tensor.clone(), parameter: None });
                }
            }
            Item::Parameter(parameter) => {
                if !self.repeats(parameter.identity()) {
                    self.flag(parameter.flag().load());
                    let held = self.held.pop().filter(|held| held.parameter.as_ref() == Some(parameter));
                    self.input(
                        held.unwrap_or_else(|| Input { tensor: parameter.value(), parameter: Some(parameter.clone()) }),
                    );
                }
            }
            Item::Constant(tensor, literal) => {
                (!self.has_plain_data).then(|| (literal, tensor.device()).hash(&mut Words(&mut self.words)));
                self.constants.push((tensor.clone(), literal.clone()));
            }
            Item::Word(_) | Item::Cell(..) => {}
        }
    }

    #[inline]
    fn flag(&mut self, flag: FlagWord) {
        self.words.push(flag.0);
    }

    #[inline]
    fn repeats(&mut self, identity: usize) -> bool {
        let input = *self.seen.entry(identity).or_insert(self.inputs.len());
        self.words.push(if input == self.inputs.len() { NEW } else { input as u64 });
        input != self.inputs.len()
    }

    #[inline(always)]
    fn input(&mut self, input: Input) {
        if self.describe(&input.tensor, input.parameter.is_some()) {
            self.inputs.push(input);
        } else {
            self.is_sound = false;
        }
    }

    /// Adds what is to be said about an input, if it has elements.
    fn describe(&mut self, tensor: &Tensor, is_parameter: bool) -> bool {
        // The transpose of quantised blocks would come to a graph as plain numbers.
        let Some(Ok(array)) = tensor.quantized_source().is_none().then(|| tensor.array()) else { return false };
        let ty = array.ty();
        let form = ty.dtype as u64 | (ty.rank() as u64) << 8 | u64::from(!is_parameter && tensor.is_split()) << 15;
        self.words.push(form | rustc_hash::FxBuildHasher.hash_one(array.device()) << 16);
        if let Some(group) = tensor.split_among().filter(|_| !is_parameter) {
            self.words.push(crate::shape::ProcessGroup::to_word(Some(group)));
        }
        if is_parameter {
            let mut bytes = ty.dtype.size().div_ceil(ty.dtype.block_len());
            for size in ty.shape.iter().map(example) {
                self.words.push(size as u64);
                bytes *= size as usize;
            }
            self.bytes = self.bytes.saturating_add(if array.device() == Device::CPU { bytes } else { usize::MAX });
        } else {
            self.sizes.extend(ty.shape.iter().map(example));
        }
        self.mark = self.mark.max(tape::mark(tensor));
        true
    }

    /// Makes sure that the parameters have their values of one moment.
    #[inline]
    pub fn read_together(&mut self) {
        if state::commits() != self.commits {
            let parameters: Vec<_> = self.inputs.iter().filter_map(|input| input.parameter.clone()).collect();
            let inputs = self.inputs.iter_mut().filter(|input| input.parameter.is_some());
            inputs.zip(state::read_together(&parameters)).for_each(|(input, value)| input.tensor = value);
        }
    }

    /// Adds what depends on all the inputs together.
    fn close(&mut self) {
        self.held.clear();
        self.given = self.inputs.len();
        self.read_together();
        // A trace cannot tell a parameter's value from the same tensor passed as an argument.
        for (index, input) in self.inputs.iter().enumerate().filter(|(_, input)| input.parameter.is_some()) {
            if let Some(&argument) =
                (input.tensor.handles() > 2).then(|| self.seen.get(&input.tensor.identity())).flatten()
            {
                self.words.extend([index as u64, argument as u64]);
            }
        }
        self.words.push(scope_word());
        if self.mark != 0 && tape::depth() > 0 {
            self.is_sound &= self.inputs.iter().all(|input| tape::check_seen(&input.tensor).is_ok());
            self.tracked.extend((0..self.inputs.len()).filter(|&index| tape::is_tracked(&self.inputs[index].tensor)));
            self.words.extend(self.tracked.iter().map(|&index| !(index as u64)));
        }
    }
}

impl Key {
    #[inline]
    fn build(request: Request, fill: impl FnOnce(&mut Lists)) -> Self {
        let mut lists = SPARE.take().unwrap_or_default();
        (lists.is_sound, lists.mark, lists.has_plain_data) = (true, 0, request.options.config.compile_once);
        lists.plain_data = 1;
        lists.words.push(rustc_hash::FxBuildHasher.hash_one(request.instance));
        if !request.has_declared_options {
            (request.options.config, request.options.signature).hash(&mut Words(&mut lists.words));
        }
        let (commits, in_transaction) = (state::commits(), state::in_transaction());
        if commits != lists.commits || in_transaction {
            lists.held.clear();
        }
        (lists.commits, lists.bytes) = (commits, if in_transaction { usize::MAX } else { 0 });
        fill(&mut lists);
        lists.close();
        Self(Some(lists))
    }

    pub fn new(request: Request) -> Self {
        Self::build(request, |lists| walk(request.arguments, &mut |item| lists.add(&item)))
    }

    pub fn with_labels(request: Request) -> (Self, Labels) {
        let mut labels = Labels::default();
        let key = Self::build(request, |lists| {
            walk_with_paths(request.arguments, &mut |item, path| {
                let (words, symbols) = (lists.words.len(), lists.sizes.len());
                lists.add(&item);
                labels.symbols.extend((0..lists.sizes.len() - symbols).map(|axis| format!("{path}.dim({axis})")));
                let aspect = match item {
                    _ if lists.words.len() == words => return,
                    Item::Mode(_) => "the training mode of",
                    Item::Settings(_) => "the settings of",
                    Item::Tensor(_) => "the rank, type, device or sharing of",
                    Item::Parameter(_) => "the shape, type, device, sharing, settings or `requires_grad` of",
                    _ => "the value of",
                };
                labels.words.push((words, format!("{aspect} `{path}`")));
            });
            let rest = "the number of tensors, the precision scope, or which arguments are shared or differentiated";
            labels.words.push((lists.words.len(), rest.into()));
        });
        labels.words.dedup_by(|next, kept| next.1 == kept.1);
        (key, labels)
    }

    /// The snapshot for the call's transaction. It has the key's inputs until it is [given back](Self::take_back).
    #[inline]
    pub fn lend(&mut self) -> Snapshot {
        let (inputs, positions) = (std::mem::take(&mut self.inputs), std::mem::take(&mut self.seen));
        Snapshot { inputs, positions, ..std::mem::take(&mut self.snapshot) }
    }

    #[inline]
    pub fn take_back(&mut self, mut snapshot: Snapshot) {
        (self.inputs, self.seen) = (std::mem::take(&mut snapshot.inputs), std::mem::take(&mut snapshot.positions));
        self.snapshot = snapshot;
    }

    /// Takes in the inputs that the code has found. The `outside` ones are the values of these parameters.
    #[inline]
    pub fn extend(&mut self, recorded: &Recorded, outside: Vec<(usize, Parameter)>, ending: &Ending) {
        let (given, has_parameters) = (self.given, !outside.is_empty());
        self.append(
            recorded.inputs[given..].iter().map(|tensor| Input { tensor: tensor.clone(), parameter: None }),
            &ending.tracked,
        );
        for (input, parameter) in outside {
            // An argument may be its value.
            if input >= given || ending.writes.iter().any(|(written, ..)| *written == input) {
                (self.inputs[input].parameter, self.bytes) = (Some(parameter), usize::MAX);
            }
        }
        if has_parameters && self.tracked.is_empty() && recorded.cuts + recorded.reads == 0 {
            self.read_together();
        }
    }

    #[inline]
    pub fn append(&mut self, inputs: impl IntoIterator<Item = Input>, tracked: &[usize]) {
        for input in inputs {
            self.mark = self.mark.max(tape::mark(&input.tensor));
            self.bytes = if input.parameter.is_some() { usize::MAX } else { self.bytes };
            self.inputs.push(input);
        }
        self.tracked.clear();
        self.tracked.extend(tracked.iter().copied());
    }

    /// Puts another tensor in the place of an input, for this call alone.
    pub fn substitute(&mut self, input: usize, tensor: Tensor) {
        (self.inputs[input].tensor, self.bytes) = (tensor, usize::MAX);
    }

    /// Frees what this thread keeps from call to call.
    pub fn release() {
        SPARE.take();
    }

    /// The input that a parameter is.
    pub fn position(&self, parameter: &Parameter) -> Option<usize> {
        self.seen.get(&parameter.identity()).copied()
    }
}

impl std::ops::Deref for Key {
    type Target = Lists;

    #[inline]
    fn deref(&self) -> &Lists {
        self.0.as_ref().expect("only `drop` takes the lists")
    }
}

impl std::ops::DerefMut for Key {
    #[inline]
    fn deref_mut(&mut self) -> &mut Lists {
        self.0.as_mut().expect("only `drop` takes the lists")
    }
}

impl Drop for Key {
    fn drop(&mut self) {
        let Lists { words, sizes, found, inputs, constants, tracked, seen, held, commits, bytes, .. } = &mut **self;
        if *bytes <= MAX_BYTES_HELD && *commits == state::commits() {
            // `held` is empty.
            std::mem::swap(held, inputs);
            held.retain(|input| input.parameter.is_some());
            held.reverse();
        }
        words.clear();
        sizes.clear();
        found.clear();
        inputs.clear();
        constants.clear();
        tracked.clear();
        seen.clear();
        _ = SPARE.try_with(|spare| spare.set(self.0.take()));
    }
}
