//! Writes kernels in CubeCL's IR. `#[cube]` fixes element types when Rust compiles, and a fused region learns its own
//! only at run time; so kernels here are ordinary functions over [`Val`]s, which carry their type as a value.

mod elementary;
mod elements;
#[cfg(test)]
mod emulation;
mod header;
mod matrix;
pub mod record;
mod value;

use super::capabilities::element_type;
use crate::dtype::DType;
use cubecl::frontend::{assign, cast_value};
use cubecl::ir::dialect::atomic::{AtomicExchangeOp, AtomicLoadOp, AtomicStoreOp};
use cubecl::ir::dialect::branch::{IfOp, RangeLoopOp};
use cubecl::ir::dialect::general::{ReadBuiltinOp, ReadScalarOp};
use cubecl::ir::dialect::memory::IndexOp;
use cubecl::ir::dialect::synchronization::{SyncOp, SyncScope};
use cubecl::ir::pliron::basic_block::BasicBlock;
use cubecl::ir::prelude::{Context, OneResultInterface, Ptr, TypeHandle, Value};
use cubecl::ir::types::{ArrayType, AtomicType, VectorType};
use cubecl::ir::{Builtin, ElemType, Scope, read_value};
use cubecl::prelude::KernelBuilder;
pub(super) use header::{Binding, Header, Slot, Word};
pub(super) use matrix::{PLANE, SQUARE, Side, Square};
pub(super) use value::Val;

fn vector_type(scope: &Scope, dtype: DType, width: usize) -> TypeHandle {
    let scalar = element_type(dtype).to_type(scope.ctx());
    if width == 1 { scalar } else { VectorType::get(scope.ctx(), scalar, width).into() }
}

/// A kernel that is being written.
pub(super) struct Code<'k> {
    scope: &'k Scope,
    header: &'k Header,
    buffers: Vec<Value>,
    words: Vec<Value>,
    /// In a member of a batch, this cube's place among the member's.
    cube: Option<Value>,
    /// Through this, planes that only emulate the matrix instructions exchange their factors.
    #[cfg(test)]
    exchange: Option<Shared>,
}

/// Memory that the units of a cube share.
#[derive(Clone, Copy)]
pub(super) struct Shared(Value, DType, usize);

impl Shared {
    fn new(scope: &Scope, ty: DType, width: usize, len: u32) -> Self {
        let array = ArrayType::get(scope.ctx(), vector_type(scope, ty, width), len as usize);
        Self(scope.create_shared(array, Some(ty.size() * width)), ty, width)
    }
}

impl<'k> Code<'k> {
    /// Declares the arguments that `header` lists.
    pub fn new(builder: &'k mut KernelBuilder, header: &'k Header) -> Self {
        let mut buffers = Vec::new();
        for binding in &header.bindings {
            let ty = vector_type(builder, binding.stored, binding.width);
            let ty = if binding.atomic { AtomicType::get(builder.ctx(), ty).into() } else { ty };
            buffers.push(builder.buffer(ty));
        }
        let mut words = Vec::new();
        for _ in 0..header.words {
            let (id, ty) =
                (builder.scalar(element_type(header.index_type())), vector_type(builder, header.index_type(), 1));
            words.push(builder.register_with_result(&ReadScalarOp::new(builder.ctx_mut(), ty, id)));
        }
        Self {
            scope: &builder.scope,
            header,
            buffers,
            words,
            cube: None,
            #[cfg(test)]
            exchange: emulation::exchange(&builder.scope, header),
        }
    }

    /// For a kernel within this one, whose arguments start at this binding and word.
    pub fn member<'m>(&'m self, header: &'m Header, binding: usize, word: Word, cube: Val) -> Code<'m> {
        let (buffers, words) = (self.buffers[binding..].to_vec(), self.words[word.0..].to_vec());
        Code { header, buffers, words, cube: Some(cube.value), ..*self }
    }

    fn add<O: OneResultInterface>(&self, make: impl FnOnce(&mut Context) -> O) -> Value {
        self.scope.register_with_result(&make(self.scope.ctx_mut()))
    }

    fn val(&self, value: Value, ty: DType, width: usize) -> Val<'_> {
        Val { code: self, value, ty, width }
    }

    pub fn word(&self, word: Word) -> Val<'_> {
        self.val(self.words[word.0], self.header.index_type(), 1)
    }

    fn builtin(&self, builtin: Builtin) -> Val<'_> {
        let ty = vector_type(self.scope, DType::U32, 1);
        self.val(self.add(|ctx| ReadBuiltinOp::new(ctx, ty, builtin)), DType::U32, 1).as_index()
    }

    /// The number of units in a cube.
    pub fn units(&self) -> u32 {
        self.header.units
    }

    /// This unit's place in its cube.
    pub fn unit(&self) -> Val<'_> {
        self.builtin(Builtin::UnitPosX)
    }

    /// This cube's place in the launch. It may lie past the last that was asked for.
    pub fn cube(&self) -> Val<'_> {
        let in_launch =
            || self.builtin(Builtin::CubePosY) * self.builtin(Builtin::CubeCountX) + self.builtin(Builtin::CubePosX);
        self.cube.map_or_else(in_launch, |cube| self.val(cube, self.header.index_type(), 1))
    }

    /// Runs `body` for each of the launch's tasks.
    pub fn each<'c>(&'c self, body: impl FnOnce(Val<'c>)) {
        let tasks = self.word(Word::TASKS);
        if self.header.is_threaded {
            let share = (tasks + (self.units() - 1)) / self.units();
            let first = self.unit() * share;
            self.repeat(first, (first + share).smaller(tasks), self.index(1), body);
        } else {
            let task = self.cube() * self.units() + self.unit();
            self.when(task.lt(tasks), || body(task));
        }
    }

    /// Runs `body` in all units of each cube that was asked for, with that cube's place.
    pub fn each_cube<'c>(&'c self, body: impl FnOnce(Val<'c>)) {
        self.when(self.cube().lt(self.word(Word::TASKS) / self.units()), || body(self.cube()));
    }

    fn fill(&self, block: Ptr<BasicBlock>, body: impl FnOnce()) {
        let outside = self.scope.inserter().get_insertion_point();
        self.scope.inserter().set_insertion_point_to_block_end(block);
        body();
        self.scope.terminate_yield();
        self.scope.inserter().set_insertion_point(outside);
    }

    pub fn when(&self, condition: Val, body: impl FnOnce()) {
        let branch = IfOp::new(self.scope.ctx_mut(), condition.value);
        self.fill(branch.then_block(self.scope.ctx()), body);
        self.fill(branch.else_block(self.scope.ctx()), || ());
        self.scope.register(&branch);
    }

    pub fn repeat<'c>(&'c self, start: Val, end: Val, step: Val, body: impl FnOnce(Val<'c>)) {
        let [start, end, step] = [start.as_index().value, end.as_index().value, step.as_index().value];
        let range = RangeLoopOp::new(self.scope.ctx_mut(), start, end, step);
        let position = self.val(range.iter_var(self.scope.ctx()), self.header.index_type(), 1);
        self.fill(range.loop_body(self.scope.ctx()), || body(position));
        self.scope.register(&range);
    }

    /// A loop that carries some values from each round to the next. None may change its type or grow wider.
    pub fn fold_all<'c>(
        &'c self,
        [start, end, step]: [Val; 3],
        first: &[Val<'c>],
        next: impl FnOnce(Val<'c>, Vec<Val<'c>>) -> Vec<Val<'c>>,
    ) -> Vec<Val<'c>> {
        let declare =
            |number: &Val| self.scope.create_local_mut(vector_type(self.scope, number.ty, number.width), None);
        let variables: Vec<_> = first.iter().map(declare).collect();
        let set = |values: &[Val]| variables.iter().zip(values).for_each(|(&at, value)| self.put(at, *value));
        let get = || first.iter().zip(&variables).map(|(value, &at)| value.with(read_value(self.scope, at))).collect();
        set(first);
        self.repeat(start, end, step, |position| set(&next(position, get())));
        get()
    }

    pub fn fold<'c, const N: usize>(
        &'c self,
        range: [Val; 3],
        first: [Val<'c>; N],
        next: impl FnOnce(Val<'c>, [Val<'c>; N]) -> [Val<'c>; N],
    ) -> [Val<'c>; N] {
        let array = |values: Vec<Val<'c>>| std::array::from_fn(|index| values[index]);
        array(self.fold_all(range, &first, |position, values| next(position, array(values)).to_vec()))
    }

    /// The range from 0 to `end`.
    pub fn up_to<'c>(&'c self, end: Val<'c>) -> [Val<'c>; 3] {
        [self.index(0), end, self.index(1)]
    }

    fn pointer(&self, list: Value, index: Val) -> Value {
        let index = cast_value(self.scope, index.value, ElemType::Index.to_type(self.scope.ctx()));
        self.add(|ctx| IndexOp::maybe_checked(ctx, list, index, false))
    }

    fn put(&self, pointer: Value, value: Val) {
        assign::expand_element(self.scope, value.value.into(), pointer.into());
    }

    fn load_at(&self, slot: Slot, index: Val) -> Val<'_> {
        let binding = &self.header.bindings[slot.binding];
        let pointer = self.pointer(self.buffers[slot.binding], index);
        let value = match binding.atomic {
            true => self.add(|ctx| AtomicLoadOp::new(ctx, pointer)),
            false => read_value(self.scope, pointer),
        };
        self.val(value, binding.stored, binding.width).unpacked(binding.dtype)
    }

    /// Offsets count from the view's first element, and wrap around to go backwards.
    pub fn load<'c>(&'c self, slot: Slot, offset: Val<'c>) -> Val<'c> {
        self.load_at(slot, self.word(slot.offset) + offset)
    }

    /// Zero unless `valid`, and then the offset may be anything.
    pub fn load_if<'c>(&'c self, valid: Val<'c>, slot: Slot, offset: Val<'c>) -> Val<'c> {
        valid.select(self.load_at(slot, valid.select(self.word(slot.offset) + offset, 0)), 0)
    }

    pub fn store<'c>(&'c self, slot: Slot, offset: Val<'c>, value: Val<'c>) {
        let binding = &self.header.bindings[slot.binding];
        let pointer = self.pointer(self.buffers[slot.binding], self.word(slot.offset) + offset);
        match binding.atomic {
            true => self.scope.register(&AtomicStoreOp::new(self.scope.ctx_mut(), pointer, value.low().value)),
            false => self.put(pointer, value.packed(binding.dtype, binding.stored)),
        }
    }

    /// Stores a word of an atomic buffer and gives the one that was there.
    pub fn exchange<'c>(&'c self, slot: Slot, offset: Val<'c>, value: Val<'c>) -> Val<'c> {
        let (pointer, value) = (self.pointer(self.buffers[slot.binding], self.word(slot.offset) + offset), value.low());
        value.with(self.add(|ctx| AtomicExchangeOp::new(ctx, pointer, value.value)))
    }

    /// Room for `len` vectors.
    pub fn shared(&self, ty: DType, width: usize, len: u32) -> Shared {
        Shared::new(self.scope, ty, width, len)
    }

    pub fn read(&self, shared: Shared, index: Val) -> Val<'_> {
        self.val(read_value(self.scope, self.pointer(shared.0, index)), shared.1, shared.2)
    }

    pub fn write(&self, shared: Shared, index: Val, value: Val) {
        self.put(self.pointer(shared.0, index), value);
    }

    /// Waits for every unit of the cube.
    pub fn barrier(&self) {
        self.scope.register(&SyncOp::new(self.scope.ctx_mut(), SyncScope::Cube));
    }

    pub fn header(&self) -> &Header {
        self.header
    }
}
