//! Writes kernels in CubeCL's IR. `#[cube]` fixes element types when Rust compiles, and a fused region learns its own
//! only at run time; so kernels here are ordinary functions over [`Val`]s, which carry their type as a value.

mod elementary;
mod elements;
mod header;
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
}

/// Memory that the units of a cube share.
#[derive(Clone, Copy)]
pub(super) struct Shared(Value, DType);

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
            let (id, ty) = (builder.scalar(element_type(DType::U32)), vector_type(builder, DType::U32, 1));
            words.push(builder.register_with_result(&ReadScalarOp::new(builder.ctx_mut(), ty, id)));
        }
        Self { scope: &builder.scope, header, buffers, words }
    }

    fn add<O: OneResultInterface>(&self, make: impl FnOnce(&mut Context) -> O) -> Value {
        self.scope.register_with_result(&make(self.scope.ctx_mut()))
    }

    fn val(&self, value: Value, ty: DType, width: usize) -> Val<'_> {
        Val { code: self, value, ty, width }
    }

    pub fn word(&self, word: Word) -> Val<'_> {
        self.val(self.words[word.0], DType::U32, 1)
    }

    fn builtin(&self, builtin: Builtin) -> Val<'_> {
        let ty = vector_type(self.scope, DType::U32, 1);
        self.val(self.add(|ctx| ReadBuiltinOp::new(ctx, ty, builtin)), DType::U32, 1)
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
        self.builtin(Builtin::CubePosY) * self.builtin(Builtin::CubeCountX) + self.builtin(Builtin::CubePosX)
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
        let range = RangeLoopOp::new(self.scope.ctx_mut(), start.value, end.value, step.value);
        let position = self.val(range.iter_var(self.scope.ctx()), DType::U32, 1);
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
        let declare = |own: &Val| self.scope.create_local_mut(vector_type(self.scope, own.ty, own.width), None);
        let variables: Vec<_> = first.iter().map(declare).collect();
        let set = |values: &[Val]| variables.iter().zip(values).for_each(|(&at, value)| self.put(at, *value));
        let get = || first.iter().zip(&variables).map(|(own, &at)| own.with(read_value(self.scope, at))).collect();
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
            true => self.scope.register(&AtomicStoreOp::new(self.scope.ctx_mut(), pointer, value.value)),
            false => self.put(pointer, value.packed(binding.dtype, binding.stored)),
        }
    }

    /// Stores a word of an atomic buffer and gives the one that was there.
    pub fn exchange<'c>(&'c self, slot: Slot, offset: Val<'c>, value: Val<'c>) -> Val<'c> {
        let pointer = self.pointer(self.buffers[slot.binding], self.word(slot.offset) + offset);
        value.with(self.add(|ctx| AtomicExchangeOp::new(ctx, pointer, value.value)))
    }

    pub fn shared(&self, ty: DType, len: u32) -> Shared {
        let array = ArrayType::get(self.scope.ctx(), vector_type(self.scope, ty, 1), len as usize);
        Shared(self.scope.create_shared(array, None), ty)
    }

    pub fn read(&self, shared: Shared, index: Val) -> Val<'_> {
        self.val(read_value(self.scope, self.pointer(shared.0, index)), shared.1, 1)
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
