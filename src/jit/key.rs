//! What a call brings: the words that must be equal for a graph to serve it, its sizes, and the graph's inputs.

use crate::cell::state::{self, Snapshot};
use crate::cell::{Argument, Item, Parameter, walk, walk_with_paths};
use crate::shape::guards::example;
use crate::tensor::{Tensor, tape};
use rustc_hash::FxHashMap;
use std::cell::Cell;
use std::hash::{BuildHasher, Hash};

thread_local! {
    /// The lists keep their capacity from call to call.
    static SPARE: Cell<Option<Box<Lists>>> = const { Cell::new(None) };
}

pub(super) struct Input {
    pub tensor: Tensor,
    pub parameter: Option<Parameter>,
}

#[derive(Default)]
pub(super) struct Lists {
    pub words: Vec<u64>,
    /// Every axis of every tensor that is not a parameter: the values of the symbols.
    pub sizes: Vec<i64>,
    pub inputs: Vec<Input>,
    /// Whether every tensor has elements that a graph can take.
    pub is_sound: bool,
    /// The latest tape that any input was computed for.
    pub mark: u64,
    /// The inputs that the gradient call around this one tracks.
    pub tracked: Vec<usize>,
    /// The input for the identity of each parameter and of each tensor.
    seen: FxHashMap<usize, usize>,
}

pub(super) struct Key(Option<Box<Lists>>);

/// What only a trace needs to know about a key.
#[derive(Default)]
pub(super) struct Details {
    pub snapshot: Snapshot,
    pub symbol_names: Vec<String>,
    /// The path of each item, after the number of words that come before it.
    pub labels: Vec<(usize, String)>,
}

/// The first word of a tensor or a parameter that has not come before. Otherwise it is the number of its input.
const NEW: u64 = u64::MAX;

impl Lists {
    #[inline(always)]
    fn add(&mut self, item: &Item) {
        match *item {
            Item::Word(word) => self.words.push(word),
            Item::Cell(_) => {}
            _ => self.add_state(item),
        }
    }

    fn add_state(&mut self, item: &Item) {
        match *item {
            Item::Mode(mode) => self.words.push(mode.0.load().into()),
            Item::Tensor(tensor) => {
                if !self.repeats(tensor.identity()) {
                    self.input(tensor.clone(), None);
                }
            }
            Item::Parameter(parameter) => {
                if !self.repeats(parameter.identity()) {
                    self.words.push(parameter.flag().load().into());
                    self.input(parameter.value(), Some(parameter.clone()));
                }
            }
            Item::Word(_) | Item::Cell(_) => {}
        }
    }

    #[inline]
    fn repeats(&mut self, identity: usize) -> bool {
        let input = *self.seen.entry(identity).or_insert(self.inputs.len());
        self.words.push(if input == self.inputs.len() { NEW } else { input as u64 });
        input != self.inputs.len()
    }

    #[inline]
    fn input(&mut self, tensor: Tensor, parameter: Option<Parameter>) {
        let Ok(array) = tensor.array() else { return self.is_sound = false };
        let ty = array.ty();
        self.words
            .push(ty.dtype as u64 | (ty.rank() as u64) << 8 | rustc_hash::FxBuildHasher.hash_one(array.device()) << 16);
        match parameter {
            Some(_) => self.words.extend(ty.shape.iter().map(|size| example(size) as u64)),
            None => self.sizes.extend(ty.shape.iter().map(example)),
        }
        self.mark = self.mark.max(tape::mark(&tensor));
        self.inputs.push(Input { tensor, parameter });
    }

    /// Adds what depends on all the inputs together.
    fn close(&mut self, commits: u64) {
        if state::commits() != commits {
            let parameters: Vec<_> = self.inputs.iter().filter_map(|input| input.parameter.clone()).collect();
            let inputs = self.inputs.iter_mut().filter(|input| input.parameter.is_some());
            inputs.zip(state::read_together(&parameters)).for_each(|(input, value)| input.tensor = value);
        }
        // A trace cannot tell a parameter's value from the same tensor passed as an argument.
        for (index, input) in self.inputs.iter().enumerate().filter(|(_, input)| input.parameter.is_some()) {
            if let Some(&argument) =
                (input.tensor.handles() > 2).then(|| self.seen.get(&input.tensor.identity())).flatten()
            {
                self.words.extend([index as u64, argument as u64]);
            }
        }
        if self.mark != 0 && tape::depth() > 0 {
            self.is_sound &= self.inputs.iter().all(|input| tape::check_seen(&input.tensor).is_ok());
            self.tracked.extend((0..self.inputs.len()).filter(|&index| tape::is_tracked(&self.inputs[index].tensor)));
            self.words.extend(self.tracked.iter().map(|&index| !(index as u64)));
        }
    }
}

impl Key {
    /// `instance` tells the instances of a generic function apart.
    #[inline]
    fn build(instance: impl Hash, fill: impl FnOnce(&mut Lists)) -> Self {
        let mut lists = SPARE.take().unwrap_or_default();
        (lists.is_sound, lists.mark) = (true, 0);
        lists.words.push(rustc_hash::FxBuildHasher.hash_one(instance));
        let commits = state::commits();
        fill(&mut lists);
        lists.close(commits);
        Self(Some(lists))
    }

    pub fn new(instance: impl Hash, arguments: &dyn Argument) -> Self {
        Self::build(instance, |lists| walk(arguments, &mut |item| lists.add(&item)))
    }

    pub fn with_details(instance: impl Hash, arguments: &dyn Argument) -> (Self, Details) {
        let Details { mut snapshot, mut symbol_names, mut labels } = Details::default();
        let key = Self::build(instance, |lists| {
            walk_with_paths(arguments, &mut |item, path| {
                let (words, symbols) = (lists.words.len(), lists.sizes.len());
                lists.add(&item);
                symbol_names.extend((0..lists.sizes.len() - symbols).map(|axis| format!("{path}.dim({axis})")));
                match item {
                    Item::Mode(mode) => snapshot.flags.insert(mode.0.identity(), lists.words[words] == 1),
                    Item::Parameter(own) if lists.words[words] == NEW => {
                        snapshot.flags.insert(own.flag().identity(), lists.words[words + 1] == 1)
                    }
                    _ => None,
                };
                let aspect = match item {
                    Item::Mode(_) => "the training mode of",
                    Item::Tensor(_) => "the rank, type, device or sharing of",
                    Item::Parameter(_) => "the shape, type, device, sharing or `requires_grad` of",
                    _ => "the value of",
                };
                labels.push((words, format!("{aspect} `{path}`")));
            });
            labels.push((lists.words.len(), "which arguments are shared or differentiated".into()));
        });
        labels.dedup_by(|next, kept| next.1 == kept.1);
        let value = |input: &Input| Some((input.parameter.as_ref()?.identity(), input.tensor.clone()));
        snapshot.values = key.inputs.iter().filter_map(value).collect();
        (key, Details { snapshot, symbol_names, labels })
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
        let Lists { words, sizes, inputs, tracked, seen, .. } = &mut **self;
        words.clear();
        sizes.clear();
        inputs.clear();
        tracked.clear();
        seen.clear();
        _ = SPARE.try_with(|spare| spare.set(self.0.take()));
    }
}
