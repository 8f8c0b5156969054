//! The promises hold for what a node is shown while slices and sites change. It runs the hub's real caches and feeds at
//! two replicas that lag, and the real engine of each node. `HOLDFAST_SEEDS` gives the number of random stories.

mod model;
mod node;

use std::sync::Arc;

use fastrand::Rng;
use holdfast_cloud::informers::cache::{Cache, Event};
use holdfast_proto::Version;
use parking_lot::Mutex;

use self::model::{EDGES, Model, endpoint, endpoints_of};
use self::node::Node;

const STEPS: usize = 150;
/// How many versions a replica may be behind.
const LAG: Version = 6;

struct Replica {
    cache: Arc<Mutex<Cache>>,
    /// How far its watch has come.
    at: Version,
}

struct Trial {
    model: Model,
    replicas: [Replica; 2],
    nodes: Vec<Node>,
}

impl Replica {
    fn start(model: &Model) -> Self {
        let mut cache = Cache::new(model.listing());
        cache.split_by(model.layout().rules());
        Self { cache: Arc::new(Mutex::new(cache)), at: model.version() }
    }

    fn watch_up_to(&mut self, version: Version, model: &Model) {
        while self.at < version.min(model.version()) {
            self.at += 1;
            model.event(self.at).into_iter().for_each(|event| self.cache.lock().apply(event));
        }
    }
}

impl Trial {
    fn new(model: Model) -> Self {
        let replicas = [(); 2].map(|()| Replica::start(&model));
        let mut nodes = Vec::from(EDGES.map(Node::new));
        nodes.iter_mut().for_each(|node| node.connect(&replicas[0].cache));
        Self { model, replicas, nodes }
    }

    fn step(&mut self, random: &mut Rng) {
        let (model, node) = (&mut self.model, &mut self.nodes[random.usize(..EDGES.len())]);
        let replica = &mut self.replicas[random.usize(..2)];
        match random.u8(..32) {
            0..8 => model.change_slice(random),
            8 | 9 => model.change_layout(random),
            10..14 => replica.watch_up_to(replica.at + random.u64(1..4), model),
            14 | 15 => replica.cache.lock().split_by(model.layout().rules()),
            16 => replica.cache.lock().apply(Event::Bookmark(replica.at)),
            17 if random.bool() => {
                replica.cache.lock().replace(model.listing());
                replica.at = model.version();
            }
            18 => {
                if random.bool() {
                    node.restart();
                }
                node.connect(&replica.cache);
            }
            19 | 20 => node.begin_barrier(model),
            21 => node.recheck(),
            22 | 23 => node.follow(),
            _ => {
                for _ in 0..random.u8(1..40) {
                    node.work(model);
                }
                node.check_list(model);
            }
        }
        self.replicas.iter_mut().for_each(|it| it.watch_up_to(model.version().saturating_sub(LAG), model));
    }

    /// Lets the replicas and the nodes catch up with the slices.
    fn run_out(&mut self) {
        self.replicas.iter_mut().for_each(|replica| replica.watch_up_to(Version::MAX, &self.model));
        self.nodes.iter_mut().for_each(|node| while node.work(&self.model) {});
    }

    fn settle(&mut self) {
        self.replicas.iter().for_each(|replica| replica.cache.lock().split_by(self.model.layout().rules()));
        self.run_out();
        // An informer asks for this when a feed waits.
        self.model.pass_time();
        self.replicas.iter().for_each(|replica| replica.cache.lock().apply(Event::Bookmark(self.model.version())));
        self.run_out();
        for node in &mut self.nodes {
            let slices = node.list().unwrap().0;
            assert_eq!(endpoints_of(&slices), self.model.layout().shown(self.model.now(), node.name), "{}", node.name);
            node.follow();
            assert_eq!((&node.client.slices, node.barriers), (&slices, 0), "{}", node.name);
        }
    }

    fn take_frames(&mut self) -> Vec<usize> {
        self.nodes.iter_mut().map(|node| std::mem::take(&mut node.frames)).collect()
    }
}

#[test]
fn any_story_keeps_the_promises() {
    for seed in 0..std::env::var("HOLDFAST_SEEDS").map_or(40, |seeds| seeds.parse().unwrap()) {
        println!("seed {seed}");
        let (mut trial, mut random) = (Trial::new(Model::new()), Rng::with_seed(seed));
        for _ in 0..2 {
            (0..STEPS).for_each(|_| trial.step(&mut random));
            trial.settle();
        }
    }
}

#[test]
fn a_change_reaches_only_the_sites_that_it_concerns() {
    let mut model = Model::new();
    let all = |b, cloud| Some(vec![endpoint("a", true), endpoint("b", b), endpoint("cloud", cloud)]);
    model.write("first", "db", all(true, true));
    model.write("second", "db", Some(vec![endpoint("c", true)]));
    let mut trial = Trial::new(model);
    trial.settle();
    trial.take_frames();
    for (name, endpoints, frames) in [
        ("first", all(false, true), [0, 1, 0, 0]),
        ("first", Some(vec![endpoint("a", true), endpoint("cloud", true)]), [0, 1, 0, 0]),
        ("third", Some(vec![endpoint("d", true)]), [0, 0, 0, 1]),
        ("third", None, [0, 0, 0, 1]),
        ("first", all(true, false), [1, 1, 1, 1]),
    ] {
        trial.model.write(name, "db", endpoints);
        trial.settle();
        assert_eq!(trial.take_frames(), frames, "{:#?}", trial.model.now()[name]);
    }

    // A replica that has just started makes the same slices: each node gets its approval and an empty Commit.
    let fresh = Replica::start(&trial.model);
    trial.nodes.iter_mut().for_each(|node| node.connect(&fresh.cache));
    trial.run_out();
    assert_eq!(trial.take_frames(), [2; 4]);
}
