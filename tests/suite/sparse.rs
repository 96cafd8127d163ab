//! Sparse tensors against dense ones, and sparse gradients.

use crate::support::*;
use sporecast::prelude::*;
use sporecast::{COOTensor, CSRTensor, ErrorKind, RowTensor};

#[test]
fn the_formats_convert_into_each_other() {
    let places = integers(&[2, 1, 0, 2, 2, 1, 2, 0]).reshape([4, 2]);
    let coo = COOTensor::new(&places, &floats(&[1.0, 2.0, 3.0, 4.0]), [4, 3]).unwrap();
    let dense = [0.0, 0.0, 2.0, 0.0, 0.0, 0.0, 4.0, 4.0, 0.0, 0.0, 0.0, 0.0];
    let csr = coo.coalesce().to_csr();
    assert_eq!(
        [&csr.indptr(), csr.indices(), csr.values()].map(values),
        [&[0.0, 1.0, 1.0, 3.0, 3.0][..], &[2.0, 0.0, 1.0], &[2.0, 4.0, 4.0]]
    );
    let rebuilt = CSRTensor::new(&csr.indptr(), csr.indices(), csr.values(), csr.shape()).unwrap();
    for actual in [
        coo.to_dense(),
        coo.t().to_dense().t(),
        rebuilt.to_dense(),
        CSRTensor::from_dense(&csr.to_dense()).unwrap().to_coo().to_dense(),
    ] {
        assert_values(&actual, &dense);
    }
    assert_values(
        &RowTensor::new(&integers(&[1, 1]), &counting([2, 2]), [3, 2]).unwrap().to_dense(),
        &[0.0, 0.0, 2.0, 4.0, 0.0, 0.0],
    );
}

#[test]
fn invalid_indices_are_refused_eager_and_compiled() {
    fn built(indptr: &Tensor, indices: &Tensor) -> Result<Tensor> {
        Ok(CSRTensor::new(indptr, indices, &Tensor::ones([2]), [2, 3])?.values().clone())
    }
    #[jit]
    fn compiled_built(indptr: &Tensor, indices: &Tensor) -> Result<Tensor> {
        built(indptr, indices)
    }
    for build in [built, compiled_built] {
        let outcome = |indptr: &[i64], indices: &[i64]| {
            build(&integers(indptr), &integers(indices)).and_then(|matrix| matrix.check())
        };
        outcome(&[0, 0, 2], &[2, 0]).unwrap();
        for (indptr, indices, words) in [
            (&[0, 1, 2][..], [0, 3], "must lie"),
            (&[0, 1, 2], [-1, 0], "must lie"),
            (&[0, 2, 1], [0, 1], "`indptr` must"),
            (&[1, 1, 2], [0, 1], "must start at 0"),
            (&[0, 2], [0, 1], "must have the shape [3]"),
        ] {
            let error = outcome(indptr, &indices).unwrap_err().to_string();
            assert!(error.contains(words), "{error}");
        }
    }
    let outside = COOTensor::new(&integers(&[0, 0, 1, 5]).reshape([2, 2]), &Tensor::ones([2]), [2, 3]);
    assert_error(&outside.unwrap_err(), ErrorKind::Index, "the columns must lie in 0..3, but entry 1 is 5");
}

#[test]
fn products_and_their_gradients_are_the_dense_ones_for_any_number_of_entries() {
    #[jit]
    fn sparse_product(a: &CSRTensor, x: &Tensor) -> Result<(Tensor, Vec<Tensor>)> {
        let (loss, _, gradients) = value_and_grad_at(&(), &[a.values(), x], |inputs| {
            a.with_values(&inputs[0]).matmul(&inputs[1]).sin().sum_all()
        })?;
        Ok((loss, gradients))
    }
    set_seed(3);
    for (rows, columns, share) in [(4, 5, 0.5), (4, 5, 0.0), (7, 3, 0.9), (6, 2, 0.3)] {
        let (dense, x) =
            (Tensor::randn([rows, columns]) * Tensor::rand([rows, columns]).lt(share), Tensor::randn([columns, 2]));
        let (loss, gradients) = sparse_product(&CSRTensor::from_dense(&dense).unwrap(), &x).unwrap();
        let (expected, _, of_dense) =
            value_and_grad_at(&(), &[&dense, &x], |inputs| inputs[0].matmul(&inputs[1]).sin().sum_all()).unwrap();
        assert_close(&loss, &expected, 1e-5, "the loss");
        assert_close(&gradients[0], &of_dense[0].masked_select(&dense.ne(0)), 1e-5, "the values' gradient");
        assert_close(&gradients[1], &of_dense[1], 1e-5, "the dense gradient");
    }
    assert_traces("sparse_product", 1);
}

fn table_loss(table: &nn::Embedding, ids: &Tensor) -> Tensor {
    table.call(ids).square().sum_all() + table.call(&ids.i(..1)).sum_all()
}

#[jit]
fn table_step(table: &nn::Embedding, opt: &optim::Adam, ids: &Tensor) -> Result<()> {
    opt.step(&value_and_grad(table, || table_loss(table, ids))?.1.clip_by_global_norm(100))
}

#[test]
fn a_sparse_table_moves_only_the_rows_that_were_used_whatever_the_form_of_its_gradient() {
    #[jit]
    fn compiled_table_loss(table: &nn::Embedding, ids: &Tensor) -> Tensor {
        table_loss(table, ids)
    }
    type Step = fn(&nn::Embedding, &optim::Adam, &Tensor) -> Result<()>;
    let steps: [Step; 3] = [
        |table, opt, ids| opt.step(&value_and_grad(table, || table_loss(table, ids))?.1),
        table_step,
        |table, opt, ids| opt.step(&value_and_grad(table, || compiled_table_loss(table, ids))?.1),
    ];
    for step in steps {
        let table = nn::Embedding::new(4, 2).weight_init(nn::Init::Constant(1.0)).sparse(true);
        let (opt, held) = (optim::Adam::new(table.trainable_params(), 0.1), table.embedding_table.value());
        let mut rows = [(1.0, 0.0, 0.0); 4];
        for (time, ids) in (1..).zip([&[2, 1, 2][..], &[1], &[3, 1], &[2, 2]]) {
            step(&table, &opt, &integers(ids)).unwrap();
            for (row, (value, mean, power)) in (0..).zip(&mut rows).filter(|(row, _)| ids.contains(row)) {
                let slope =
                    2.0 * *value * ids.iter().filter(|&&id| id == row).count() as f64 + f64::from(ids[0] == row);
                (*mean, *power) = (0.9 * *mean + 0.1 * slope, 0.999 * *power + 0.001 * slope * slope);
                *value -= 0.1 * (1.0 - 0.999f64.powi(time)).sqrt() / (1.0 - 0.9f64.powi(time)) * *mean / power.sqrt();
            }
            assert_near(
                &values(&table.embedding_table.value()),
                &rows.map(|row| [row.0; 2]).concat(),
                1e-5,
                "the table",
            );
        }
        assert_values(&held, &[1.0; 8]);
    }
}

#[test]
fn a_sparse_gradient_reads_as_the_dense_one_and_becomes_it_if_the_table_is_tied() {
    let (table, ids) = (nn::Embedding::new(3, 1).weight_init(nn::Init::Constant(1.0)).sparse(true), integers(&[2, 2]));
    let weights = &table.embedding_table;
    let (_, grads) = value_and_grad(&table, || table_loss(&table, &ids)).unwrap();
    assert_eq!(grads.get_rows(weights).unwrap().shape().to_vec(), [3, 1]);
    assert_values(grads.get(weights).unwrap(), &[0.0, 0.0, 5.0]);
    assert_values(&grads.global_norm(), &[5.0]);
    let (_, grads) = value_and_grad(&table, || table_loss(&table, &ids) + weights.value().sum_all()).unwrap();
    assert!(grads.get_rows(weights).is_none());
    assert_values(grads.get(weights).unwrap(), &[1.0, 1.0, 6.0]);
}

#[test]
fn the_work_of_a_sparse_step_does_not_grow_with_the_table() {
    let cost = |rows: usize| {
        let table = nn::Embedding::new(rows, 4).sparse(true);
        let opt = optim::Adam::new(table.trainable_params(), 0.1);
        let graph = jit::inspect(|| table_step(&table, &opt, &integers(&[3, 1, 3]))).unwrap();
        (graph.flops, graph.arena_bytes)
    };
    assert_eq!(cost(10), cost(10_000));
}
