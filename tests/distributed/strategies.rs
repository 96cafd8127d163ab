//! Layouts that follow from a few splits, or from a search.

use crate::decoder::{self, WithLoss, by_hand};
use crate::launch::{folder, on_ranks};
use crate::meshes::{adam, assert_losses, batch, elements, model, plain_step};
use crate::support::*;
use sporecast::ErrorKind;
use sporecast::distributed::{Cluster, Mesh, Sharded, Strategy};
use sporecast::prelude::*;

fn assert_trains(strategy: &Strategy) -> Result<Sharded<WithLoss>> {
    let sharded = Sharded::new(model(), &batch(0), strategy)?;
    let opt = adam(sharded.trainable_params());
    assert_losses(&model(), |step| plain_step(&sharded, &opt, &batch(step)))?;
    let report = report("plain_step");
    assert!(report.eager_calls == 0 && report.notes.is_empty(), "{report}");
    Ok(sharded)
}

#[test]
fn a_few_splits_propagate() {
    on_ranks(&[2, 4], |_, size| {
        let sharded = assert_trains(&by_hand(&Mesh::new([("data", size / 2), ("model", 2)])?))?;
        let axes = distributed::layouts(&sharded)
            .into_iter()
            .filter_map(|(name, shard)| Some((name.strip_prefix("net.1.")?.to_owned(), shard.axis)));
        let expected = [
            ("query.weight", 0),
            ("key.weight", 0),
            ("value.weight", 0),
            ("out.weight", 1),
            ("up.weight", 0),
            ("up.bias", 0),
            ("down.weight", 1),
        ];
        assert_eq!(Vec::from_iter(axes), expected.map(|(name, axis)| (name.to_owned(), axis)));
        // Other sizes get a plan of their own, even those that the ranks do not divide.
        let odd = decoder::batch(0, 12, [3, 5]);
        let fresh = Sharded::new(model(), &batch(0), &by_hand(&Mesh::new([("data", size / 2), ("model", 2)])?))?;
        assert_close(&fresh.call(&odd), &model().call(&odd), 1e-5, "another batch");
        Ok(())
    });
}

#[test]
fn parameters_in_storage_take_their_share_of_the_memory() {
    on_ranks(&[4], |_, _| {
        let strategy =
            Strategy::new(&Mesh::new([("data", 4)])?).shard("input.*", 0, "data").shard_storage("net.*", 0, "data");
        assert_eq!(elements(&assert_trains(&strategy)?) * 4, elements(&model()));
        Ok(())
    });
}

#[test]
fn a_searched_strategy_trains_as_one_process() {
    on_ranks(&[4], |_, _| {
        let mesh = Mesh::new([("data", 2), ("model", 2)])?;
        // Traffic is nearly free, and the whole model does not fit.
        let whole = Strategy::new(&mesh).estimate(&model(), &batch(0), &Cluster::new(1e6, 1e9, 1e9))?.memory();
        let strategy =
            Strategy::search(&mesh, &model(), &batch(0), &Cluster::new(1e6, 0.43 * whole, 1e9).latency(0.0))?;
        assert!(elements(&assert_trains(&strategy)?) < elements(&model()), "{strategy}");
        Ok(())
    });
}

#[test]
fn the_search_is_as_cheap_as_data_parallelism_and_the_usual_strategy() -> Result<()> {
    let (model, mesh) =
        (WithLoss { net: decoder::decoder(4096, 1024, 16, 3) }, Mesh::new([("data", 2), ("model", 4)])?);
    let data = Strategy::new(&mesh).shard("input.*", 0, "data").shard("input.*", 0, "model");
    for (shape, bandwidth) in [([8, 16], 1e10), ([64, 1024], 1e10), ([8, 256], 3e11)] {
        let (example, cluster) = (decoder::batch(0, 4096, shape), Cluster::new(1e14, 8e10, bandwidth));
        let searched = Strategy::search(&mesh, &model, &example, &cluster)?;
        let seconds = |strategy: &Strategy| strategy.estimate(&model, &example, &cluster).map(|cost| cost.seconds());
        assert!(seconds(&searched)? <= seconds(&data)?.min(seconds(&by_hand(&mesh))?), "{shape:?}: {searched}");
        let folder = tempfile::tempdir().unwrap();
        searched.save(folder.path().join("strategy.json"))?;
        assert_eq!(Strategy::load(folder.path().join("strategy.json"))?, searched);
    }
    let (example, small) = (decoder::batch(0, 4096, [8, 16]), Cluster::new(1e14, 1e6, 1e10));
    assert_error(&Strategy::search(&mesh, &model, &example, &small).unwrap_err(), ErrorKind::Memory, "needs");
    assert_error(
        &data.shard("weights", 0, "data").estimate(&model, &example, &small).unwrap_err(),
        ErrorKind::Value,
        "no parameter",
    );
    Ok(())
}

#[test]
fn an_operation_can_ask_for_its_own_split() {
    #[derive(Cell)]
    struct Hinted(nn::Conv2d, nn::BatchNorm2d, nn::Conv2d);
    impl Construct for Hinted {
        fn construct(&self, x: &Tensor) -> Tensor {
            self.2.call(&self.1.call(&distributed::shard(&self.0.call(x), 1, "model")).relu()).square().mean_all()
        }
    }
    on_ranks(&[4], |_, _| {
        let build = || {
            set_seed(1);
            let net = Hinted(nn::Conv2d::new(3, 4, 3), nn::BatchNorm2d::new(4), nn::Conv2d::new(4, 2, 3));
            net.set_train(true);
            net
        };
        let (x, whole) = (counting([4, 3, 5, 5]).sin(), build());
        let strategy = Strategy::new(&Mesh::new([("data", 2), ("model", 2)])?).shard("input", 0, "data");
        let sharded = Sharded::new(build(), &x, &strategy)?;
        assert_eq!(distributed::layouts(&sharded)[0].0, "0.weight");
        for net in [&sharded as &dyn Construct, &whole] {
            optim::SGD::new(net.trainable_params(), 0.5).step(&value_and_grad(net, || net.call(&x))?.1)?;
        }
        crate::training::assert_same(&sharded, &whole);
        Ok(())
    });
}

#[test]
fn ranks_with_different_strategies_get_an_error() {
    on_ranks(&[2], |rank, _| {
        let strategy = Strategy::new(&Mesh::new([("model", 2)])?).shard("*.up.weight", rank, "model");
        assert_error(&Sharded::new(model(), &batch(0), &strategy).unwrap_err(), ErrorKind::Distributed, "strategies");
        Ok(())
    });
}

#[test]
fn a_rank_that_splits_nothing_among_others_that_do_gets_an_error() {
    on_ranks(&[2], |rank, _| {
        let whole = Strategy::new(&Mesh::new([("model", 2)])?);
        let strategy = if rank == 0 { whole } else { whole.shard("*.up.weight", 0, "model") };
        assert_error(&Sharded::new(model(), &batch(0), &strategy).unwrap_err(), ErrorKind::Distributed, "strategies");
        Ok(())
    });
}

#[test]
fn ranks_with_different_shapes_get_an_error() {
    on_ranks(&[2], |rank, _| {
        let sharded = Sharded::new(model(), &batch(0), &by_hand(&Mesh::new([("data", 1), ("model", 2)])?))?;
        assert_fails(&sharded.call(&decoder::batch(0, 12, [2, 3 + rank])), ErrorKind::Distributed, "rank 1");
        Ok(())
    });
}

#[test]
#[cfg(feature = "mindspore")]
fn a_graph_is_split_into_a_file_for_each_rank() {
    on_ranks(&[2], |rank, _| {
        let (folder, x) = (folder().unwrap(), counting([2, 8]).sin());
        let graph = io::load("tests/data/mlp.mindir")?;
        if rank == 0 {
            let strategy = Strategy::new(&Mesh::new([("model", 2)])?).shard("fc1.weight", 0, "model");
            distributed::split_graph(&graph, std::slice::from_ref(&x), &strategy, &folder)?;
        }
        distributed::barrier()?;
        let part = |rank: usize| io::load(folder.join(format!("rank-{rank}.sporecast")));
        assert_close(&part(rank)?.call(&x), &graph.call(&x), 1e-5, "the split graph");
        assert_eq!(elements(&part(rank)?), (elements(&graph) - 4) / 2 + 4);
        let other = part(1 - rank).and_then(|other| other.run(&[&x]));
        assert_error(&other.unwrap_err(), ErrorKind::Distributed, "rank");
        Ok(())
    });
}
