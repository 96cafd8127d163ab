//! Sums of many tensors over the ranks, in a few large collectives that are under way while later tensors are computed.

use super::concat;
use crate::error::Result;
use crate::ir::Exchange;
use crate::shape::guards::example;
use crate::shape::{ProcessGroup, Size};
use crate::tensor::Tensor;
use std::ops::Range;

const PURPOSE: &str = "the sum of the gradients";
/// Unless told otherwise, there are so many buckets, but none much smaller or larger than this.
const BUCKETS: usize = 4;
const SIZES: [usize; 2] = [1 << 20, 25 << 20];

pub(crate) struct Buckets {
    pub group: ProcessGroup,
    offered: Vec<Option<Tensor>>,
    /// The positions in each bucket. The last come first, as their gradients do.
    members: Vec<Range<usize>>,
    begun: Vec<Tensor>,
    overlaps: bool,
}

impl Buckets {
    /// For tensors like these. Unless it `overlaps`, nothing begins before [`finish`](Self::finish).
    pub fn new(group: ProcessGroup, samples: &[Tensor], bytes: Option<usize>, overlaps: bool) -> Result<Self> {
        let size = |tensor: &Tensor| tensor.ty().map(|ty| example(&ty.len()) as usize * ty.dtype.size());
        let sizes = samples.iter().map(size).collect::<Result<Vec<_>>>()?;
        let most = bytes.unwrap_or_else(|| (sizes.iter().sum::<usize>() / BUCKETS).clamp(SIZES[0], SIZES[1]));
        let kind = |position: usize| (samples[position].dtype(), samples[position].device());
        let (mut members, mut filled) = (Vec::<Range<usize>>::new(), 0);
        for position in (0..samples.len()).rev() {
            match members.last_mut().filter(|last| filled < most && kind(last.start) == kind(position)) {
                Some(last) => (last.start, filled) = (position, filled + sizes[position]),
                None => {
                    members.push(position..position + 1);
                    filled = sizes[position];
                }
            }
        }
        Ok(Self { group, offered: vec![None; samples.len()], members, begun: Vec::new(), overlaps })
    }

    pub fn offer(&mut self, position: usize, tensor: Tensor) -> Result<()> {
        self.offered[position] = Some(tensor);
        if self.overlaps { self.begin_full() } else { Ok(()) }
    }

    /// They begin in their own order, whatever that of the offers is on this rank.
    fn begin_full(&mut self) -> Result<()> {
        while let Some(members) = self.members.get(self.begun.len()).map(|range| &self.offered[range.clone()])
            && members.iter().all(Option::is_some)
        {
            let flat = Vec::from_iter(members.iter().flatten().map(|member| member.reshape([member.numel()])));
            self.begun.push(self.group.exchange(Exchange::Begin(self.begun.len()), PURPOSE, &concat(&flat, 0))?);
        }
        Ok(())
    }

    /// The sums, once every tensor has been offered.
    pub fn finish(mut self) -> Result<Vec<Tensor>> {
        self.begin_full()?;
        for (bucket, (members, begun)) in self.members.into_iter().zip(self.begun).enumerate() {
            let (sum, mut start) = (self.group.exchange(Exchange::End(bucket), PURPOSE, &begun)?, Size::ZERO);
            for tensor in self.offered[members].iter_mut().flatten() {
                let ty = tensor.ty()?.into_owned();
                (*tensor, start) =
                    (sum.part(0, start.clone(), ty.len())?.reshaped(ty.shape.clone())?, &start + &ty.len());
            }
        }
        Ok(self.offered.into_iter().flatten().collect())
    }
}
