//! Tables on parameter servers, against one process with a sparse embedding.

use crate::decoder::loss;
use crate::launch::{folder, on_ranks};
use crate::meshes::{STEPS, adam, batch, model, share};
use crate::support::*;
use sporecast::ErrorKind;
use sporecast::distributed::{Checkpoints, DataParallel, ParameterServers};
use sporecast::prelude::*;

fn table_and_rest() -> (Parameter, nn::SequentialCell) {
    let mut layers = model().net.into_cells();
    (layers.remove(0).trainable_params()[0].clone(), layers.into())
}

/// The losses, and the table after them.
fn on_one_process() -> Result<[Tensor; 2]> {
    let (whole, mut losses) = (model(), Vec::new());
    let table = whole.trainable_params()[0].clone();
    table.set_sparse_grad(true);
    let opt = adam(whole.trainable_params());
    for step in 0..STEPS {
        let (loss, gradients) = value_and_grad(&whole, || whole.call(&batch(step)))?;
        opt.step(&gradients).map(|()| losses.push(loss))?;
    }
    Ok([ops::stack(&losses, 0), table.value()])
}

#[test]
fn served_rows_train_as_a_sparse_embedding_with_any_cache() {
    on_ranks(&[2, 4], |_, size| {
        let [expected, trained] = on_one_process()?;
        for cached_rows in [0, 5, 100] {
            let (mut servers, (table, rest)) = (ParameterServers::new(size / 2)?, table_and_rest());
            let words = servers.add("words", &table, cached_rows, adam)?;
            if servers.is_server() {
                servers.serve()?;
            } else {
                let (opt, mut losses) = (adam(rest.trainable_params()), Vec::new());
                let workers = DataParallel::among(servers.workers(), &(&rest, &opt))?;
                for step in 0..STEPS {
                    let [ids, next] = share(step, servers.workers());
                    let rows = words.pull(&ids)?;
                    let (loss, gradients, of_rows) =
                        workers
                            .value_and_grad_at(&rest, ids.dim(0), &[&rows], |rows| loss(&rest.call(&rows[0]), &next))?;
                    words.push(&of_rows[0])?;
                    opt.step(&gradients).map(|()| losses.push(loss))?;
                }
                assert_close(&ops::stack(&losses, 0), &expected, 1e-5, "the losses");
                assert_error(&words.pull(&integers(&[12])).unwrap_err(), ErrorKind::Index, "12");
                servers.release()?;
            }
            let saved = folder().unwrap().join(format!("{size} {cached_rows}"));
            Checkpoints::new(&saved).save(&servers, STEPS)?;
            assert_close(&io::load_checkpoint(&saved)?["words.table"], &trained, 1e-5, "the table");
        }
        Ok(())
    });
}
