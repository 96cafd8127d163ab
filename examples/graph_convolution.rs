//! A graph convolutional network finds the communities of a random graph from a few labelled nodes. A node's own features
//! are too noisy to tell its community; those of its neighbours together are not.

use sporecast::prelude::*;
use sporecast::{COOTensor, CSRTensor};

const NODES: usize = 900;
const COMMUNITIES: usize = 3;
const LABELLED: usize = 60;

#[derive(Cell)]
struct Gcn {
    hidden: nn::Dense,
    out: nn::Dense,
}

impl Construct<(CSRTensor, Tensor)> for Gcn {
    fn construct(&self, (links, features): &(CSRTensor, Tensor)) -> Tensor {
        let hidden = links.matmul(&self.hidden.call(features)).relu();
        links.matmul(&self.out.call(&hidden))
    }
}

#[jit]
fn train_step(net: &Gcn, opt: &optim::Adam, graph: &(CSRTensor, Tensor), labels: &Tensor) -> Result<Tensor> {
    let (loss, grads) = value_and_grad(net, || ops::cross_entropy(&net.call(graph).i(..LABELLED), labels))?;
    opt.step(&grads)?;
    Ok(loss)
}

/// The links, each over the roots of the degrees of its ends. Every node has one to itself.
fn random_links(community: &Tensor) -> Result<CSRTensor> {
    let chance = ops::where_(&community.unsqueeze(1).eq(community), 0.03, 0.002);
    let upper = chance.rand_like().lt(&chance).triu(1);
    let links = COOTensor::from_dense(&((&upper | upper.t()) + Tensor::eye(NODES)))?;
    let degrees = links.matmul(&Tensor::ones([NODES]));
    Ok(links.with_values(&degrees.index_select(0, &links.indices()).prod(1).rsqrt()).to_csr())
}

fn main() -> Result<()> {
    set_seed(1);
    let community = Tensor::arange(NODES) % COMMUNITIES;
    let features = community.one_hot(8) + Tensor::randn([NODES, 8]);
    let accuracy = |scores: &Tensor| scores.argmax(1).eq(&community).i(LABELLED..).mean_all().item::<f32>();
    println!("from each node's own features: {:.3}", accuracy(&features.i((.., ..COMMUNITIES)))?);

    let graph = (random_links(&community)?, features);
    println!("{NODES} nodes, {} links, {LABELLED} labels", graph.0.nnz());
    let net = Gcn { hidden: nn::Dense::new(8, 16), out: nn::Dense::new(16, COMMUNITIES) };
    let opt = optim::Adam::new(net.trainable_params(), 2e-2);
    for step in 1..=100 {
        let loss = train_step(&net, &opt, &graph, &community.i(..LABELLED))?;
        if step % 20 == 0 {
            println!("step {step:3}: loss {:.4}", loss.item::<f32>()?);
        }
    }
    println!("test accuracy: {:.3}", accuracy(&net.call(&graph))?);
    Ok(())
}
