//! The strategies of `cubek` that are candidates, each with one tiling for all sizes. Its own choices change with the sizes,
//! so a growing sequence would compile again, and some of them need more registers than a unit has.

use crate::dtype::DType::{self, BF16, F16, F32};
use cubecl::features::MmaConfig;
use cubecl::prelude::{Client, Scalar};
use cubek::matmul::definition::{MatmulAvailabilityError, MatmulProblem, MatmulSetupError};
use cubek::matmul::multi_level::components::{stage::PartitionBuffering, tile::TileMatmulKind};
use cubek::matmul::multi_level::definition::{BatchMatmulBlueprint, TilingScheme};
use cubek::std::cube_count::{CubeCountStrategy, GlobalOrder, HypercubeBlueprint};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Algorithm {
    Simple,
    DoubleBuffered,
    Ordered,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Strategy {
    pub name: &'static str,
    pub algorithm: Algorithm,
    /// The type of its factors there, if it uses them. `f32` stands for TF32.
    pub tensor_cores: Option<DType>,
    /// The tiles of a plane, or of a unit without tensor cores: down, across and in depth.
    partition: (u32, u32, u32),
    /// The partitions of a cube, down and across.
    stage: [u32; 2],
}

impl Strategy {
    /// Those with asynchronous copies and TMA are left out, because CubeCL's compiler for PTX has neither.
    pub const PRODUCTS: &[Self] = &[
        Self::new("cubek simple", Algorithm::Simple, None, (2, 2, 1), [16, 16]),
        Self::new("cubek double-buffered", Algorithm::DoubleBuffered, None, (1, 2, 2), [16, 8]),
        Self::new("cubek simple tf32", Algorithm::Simple, Some(F32), (2, 4, 2), [4, 1]),
        Self::new("cubek double-buffered tf32", Algorithm::DoubleBuffered, Some(F32), (2, 4, 2), [4, 1]),
        Self::new("cubek double-buffered f16", Algorithm::DoubleBuffered, Some(F16), (2, 4, 1), [4, 1]),
        Self::new("cubek ordered f16", Algorithm::Ordered, Some(F16), (2, 4, 2), [4, 1]),
        Self::new("cubek double-buffered bf16", Algorithm::DoubleBuffered, Some(BF16), (2, 4, 1), [4, 1]),
        Self::new("cubek ordered bf16", Algorithm::Ordered, Some(BF16), (2, 4, 2), [4, 1]),
    ];
    pub const CONVOLUTIONS: &[Self] = &[
        Self::new("cubek convolution", Algorithm::Simple, None, (2, 2, 2), [16, 16]),
        Self::new("cubek convolution tf32", Algorithm::Simple, Some(F32), (2, 4, 2), [4, 1]),
        Self::new("cubek convolution f16", Algorithm::Simple, Some(F16), (4, 4, 2), [2, 2]),
        Self::new("cubek convolution bf16", Algorithm::Simple, Some(BF16), (4, 4, 2), [2, 2]),
    ];

    const fn new(
        name: &'static str,
        algorithm: Algorithm,
        tensor_cores: Option<DType>,
        partition: (u32, u32, u32),
        stage: [u32; 2],
    ) -> Self {
        Self { name, algorithm, tensor_cores, partition, stage }
    }

    /// It depends on the problem's types and layouts, and not on its sizes.
    pub fn blueprint(
        &self,
        client: &Client,
        problem: &MatmulProblem,
    ) -> Result<BatchMatmulBlueprint, MatmulSetupError> {
        let (device, types) = (client.properties(), &problem.global_dtypes);
        let (kind, tile) = if self.tensor_cores.is_some() {
            let (lhs, rhs, output) = (types.lhs, types.rhs, f32::elem_type_native());
            let suits = |size: &&MmaConfig| (size.a_type, size.b_type, size.cd_type) == (lhs, rhs, output);
            let sizes = device.features.matmul.cmma.iter().filter(suits).map(|size| (size.m, size.n, size.k));
            let squarest = sizes.max_by_key(|&(m, n, k)| (m.min(n), k));
            let lack = MatmulAvailabilityError::CmmaInstructionUnavailable { lhs, rhs, output, size: None };
            (TileMatmulKind::Cmma, squarest.ok_or(lack)?)
        } else {
            (TileMatmulKind::Register, (4, 4, 4))
        };
        let tiling = TilingScheme::builder()
            .with_tile_size(tile.into())
            .with_partition_size(self.partition.into())
            .with_stage_size((self.stage[0], self.stage[1], 1).into())
            .build()
            .map_err(|cause| MatmulSetupError::InvalidConfig(Box::new(cause)))?;
        let cubes = HypercubeBlueprint::builder()
            .global_order(GlobalOrder::SwizzleRow(4))
            .cube_count_strategy(CubeCountStrategy::Flattened);
        let blueprint = BatchMatmulBlueprint::builder(kind, tiling, device.hardware.plane_size_max, problem)
            .partition_buffering(PartitionBuffering::Single)
            .hypercube_blueprint(cubes.build())
            .build();
        Ok(BatchMatmulBlueprint { check_m_bounds: true, check_n_bounds: true, check_k_bounds: true, ..blueprint })
    }
}
