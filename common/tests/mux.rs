//! Two stream layers, joined by a link in memory.

use std::collections::VecDeque;
use std::time::Instant;

use bytes::Bytes;
use futures::FutureExt;
use holdfast_common::mux::{End, Event, Mux, Numbers, Side, StreamHandle};
use holdfast_proto::sync::transfer::{Peer, Reassembler};
use holdfast_proto::wire::{
    self, Body, Data, FEED_WINDOW, Failure, Frame, MAX_DATA, MAX_REQUESTS, REPLY_WINDOW, Request,
};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const EDGE: usize = 0;
const CLOUD: usize = 1;

struct Endpoint {
    mux: Mux<()>,
    numbers: Numbers,
    reassembler: Reassembler,
    /// Messages on their way to the other side.
    wire: VecDeque<Bytes>,
    opened: Vec<StreamHandle>,
    frames: Vec<Frame>,
}

struct Link([Endpoint; 2]);

impl Link {
    fn new() -> Self {
        Self([(Side::Edge, Peer::Cloud), (Side::Cloud, Peer::Edge)].map(|(side, peer)| {
            let mux = Mux::new(side);
            let (wire, opened, frames) = Default::default();
            Endpoint { mux, numbers: Numbers::of(side), reassembler: Reassembler::new(peer), wire, opened, frames }
        }))
    }

    fn mux(&mut self, side: usize) -> &mut Mux<()> {
        &mut self.0[side].mux
    }

    fn open(&mut self, side: usize, first: Body) -> Result<StreamHandle, Failure> {
        let Endpoint { mux, numbers, .. } = &mut self.0[side];
        let held = mux.open(numbers, &first)?;
        mux.post(held.stream, first);
        Ok(held)
    }

    /// Delivers one message, with two more on the wire behind it. False if there was none.
    fn carry(&mut self, from: usize) -> bool {
        while self.0[from].wire.len() < 3
            && let Some((message, _)) = self.mux(from).pop(Instant::now()).unwrap()
        {
            self.0[from].wire.push_back(message);
        }
        let Some(message) = self.0[from].wire.pop_front() else { return false };
        let to = &mut self.0[1 - from];
        let frame = to.mux.hear(to.reassembler.receive(message).unwrap(), Instant::now());
        match frame.and_then(|frame| to.mux.receive(frame)) {
            Some(Event::Opened(held, _)) => to.opened.push(held),
            Some(Event::Frame(frame)) => to.frames.push(frame),
            None => {}
        }
        true
    }

    fn drain(&mut self) {
        while self.carry(EDGE) | self.carry(CLOUD) {}
    }

    /// Sends Data if there is credit for it.
    fn write(&mut self, side: usize, stream: u64, bytes: Bytes, last: bool) -> bool {
        let body = Body::Data(Data { bytes, last });
        let may_send = self.mux(side).may_send(stream, &body).unwrap();
        if may_send {
            self.mux(side).post(stream, body);
        }
        may_send
    }
}

/// It does not compress.
fn noise(seed: u64, length: usize) -> Bytes {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes.into()
}

fn request(target: &str) -> Request {
    Request { method: "GET".into(), target: target.into(), ..Request::default() }
}

fn two_way(is_bulk: bool) -> Body {
    Body::Request(Request { streamed: true, ..request(if is_bulk { "/log?follow=true" } else { "/" }) })
}

/// One direction of one stream.
struct Transfer {
    from: usize,
    stream: u64,
    whole: Bytes,
    unsent: Option<Bytes>,
    arrived: Vec<u8>,
    is_complete: bool,
}

impl Transfer {
    fn new(from: usize, stream: u64, length: usize) -> Self {
        let whole = noise(stream * 2 + from as u64, length);
        Self { from, stream, unsent: Some(whole.clone()), whole, arrived: Vec::new(), is_complete: false }
    }

    fn write(&mut self, link: &mut Link, most: usize) {
        let is_held = link.mux(self.from).end_of(self.stream).is_none();
        let Some(mut rest) = self.unsent.clone().filter(|_| is_held) else { return };
        let piece = rest.split_to(rest.len().min(most));
        if link.write(self.from, self.stream, piece, rest.is_empty()) {
            self.unsent = Some(rest).filter(|rest| !rest.is_empty());
        }
    }

    fn read(&mut self, link: &mut Link) {
        if let Ok(Some(data)) = link.mux(1 - self.from).read_data(self.stream) {
            self.arrived.extend(data.bytes);
            self.is_complete = data.last;
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 40, ..ProptestConfig::default() })]

    /// The first reader never reads before the very end, and holds up no other.
    #[test]
    fn data_arrives_whole_and_in_order_within_bounded_memory(
        streams in prop::collection::vec((0..2usize, any::<bool>(), [0..400_000usize, 0..400_000usize]), 1..5),
        schedule in prop::collection::vec((0..4u8, any::<prop::sample::Index>(), 0..=16u32), 0..1500),
    ) {
        let (mut link, mut transfers) = (Link::new(), Vec::new());
        for &(opener, is_bulk, lengths) in &streams {
            let stream = link.open(opener, two_way(is_bulk)).unwrap().stream;
            transfers.extend([EDGE, CLOUD].map(|from| Transfer::new(from, stream, lengths[from])));
        }
        for (action, index, size) in schedule {
            let which = index.index(transfers.len());
            match action {
                0 => transfers[which].write(&mut link, 1 << size),
                1 if which > 0 => transfers[which].read(&mut link),
                _ => _ = link.carry(which % 2),
            }
            for side in [EDGE, CLOUD] {
                prop_assert!(link.mux(side).load().1 <= streams.len() * REPLY_WINDOW);
            }
        }
        for first_reader in [1, 0] {
            for _ in 0..20 {
                transfers.iter_mut().for_each(|transfer| transfer.write(&mut link, MAX_DATA));
                link.drain();
                transfers[first_reader..].iter_mut().for_each(|transfer| transfer.read(&mut link));
            }
            for transfer in &transfers[first_reader..] {
                prop_assert!(transfer.is_complete && transfer.arrived == transfer.whole);
            }
        }
        for Transfer { from, stream, .. } in transfers {
            prop_assert_eq!(link.mux(from).end_of(stream), Some(&End::Finished));
            link.mux(from).release(stream, || Failure::unavailable("unsaid"));
            prop_assert!(!link.carry(from), "a stream that is finished needs no farewell");
        }
        prop_assert_eq!([EDGE, CLOUD].map(|side| link.mux(side).load()), [(0, 0); 2]);
    }

    #[test]
    fn frames_of_any_size_keep_their_order_within_a_stream(
        frames in prop::collection::vec((1..4u64, 0..=16u32, 0..3u8), 1..40),
    ) {
        let (mut link, mut sent) = (Link::new(), Vec::new());
        for (index, (stream, size, carried)) in frames.into_iter().enumerate() {
            let body = Body::Objects(wire::Objects { kinds: 0, printer: 0, records: vec![noise(index as u64, 1 << size)] });
            sent.push(Frame::new(stream, body.clone()));
            link.mux(CLOUD).post(stream, body);
            (0..carried).for_each(|_| _ = link.carry(CLOUD));
        }
        link.drain();
        let mut arrived = std::mem::take(&mut link.0[EDGE].frames);
        for frames in [&mut sent, &mut arrived] {
            frames.sort_by_key(|frame| frame.stream);
        }
        prop_assert!(arrived == sent);
    }

    /// Every stream sends as fast as it may, for good.
    #[test]
    fn no_stream_starves_and_bulk_streams_share_one_turn(normal in 1..5usize, bulk in 2..5usize) {
        let mut link = Link::new();
        let streams: Vec<_> = (0..normal + bulk).map(|it| link.open(EDGE, two_way(it >= normal)).unwrap().stream).collect();
        link.drain();
        let (piece, mut arrived) = (noise(1, 16 << 10), vec![0; streams.len()]);
        for _ in 0..500 {
            for (&stream, arrived) in streams.iter().zip(&mut arrived) {
                while link.write(CLOUD, stream, piece.clone(), false) {}
                *arrived += link.mux(EDGE).read_data(stream).unwrap().map_or(0, |data| data.bytes.len());
            }
            link.carry(CLOUD);
            while link.carry(EDGE) {}
        }
        let (normal, bulk) = arrived.split_at(normal);
        prop_assert!(bulk.iter().all(|&bytes| bytes > 0), "{arrived:?}");
        prop_assert!(normal.iter().all(|&bytes| bytes + 2 * piece.len() >= bulk.iter().sum()), "{arrived:?}");
    }

    #[test]
    fn whatever_a_peer_sends_memory_stays_bounded(frames in prop::collection::vec((0..6u64, 0..7u8, 0..=18u32), 0..300)) {
        let mut link = Link::new();
        link.open(CLOUD, two_way(false)).unwrap();
        for (stream, kind, size) in frames {
            let data = Data { bytes: vec![0; 1 << size].into(), last: size == 0 };
            let body = match kind {
                0 => two_way(size % 2 == 0),
                1 => Body::Application(Default::default()),
                2 => Body::ReplicaState(Default::default()),
                3 => Body::Response(wire::Response { data: Some(data), ..Default::default() }),
                4 => Body::Credit(u32::MAX >> size),
                5 if size == 0 => Body::Cancel(Default::default()),
                _ => Body::Data(data),
            };
            link.mux(CLOUD).receive(Frame::new(stream, body));
            let (streams, unread) = link.mux(CLOUD).load();
            prop_assert!(streams <= 4 && unread <= streams * REPLY_WINDOW);
        }
    }
}

#[test]
fn a_barrier_overtakes_a_copy_that_fills_the_link() {
    let mut link = Link::new();
    let copy = link.open(EDGE, two_way(true)).unwrap().stream;
    while link.write(EDGE, copy, noise(1, MAX_DATA), false) {}
    link.carry(EDGE);
    let on_the_wire = link.0[EDGE].wire.len();
    link.mux(EDGE).post(101, Body::Barrier(Default::default()));
    (0..=on_the_wire).for_each(|_| assert!(link.carry(EDGE)));
    assert_eq!(link.0[CLOUD].opened.iter().map(|held| held.stream).collect::<Vec<_>>(), [copy, 101]);
    assert_eq!(link.mux(CLOUD).load().1, 0, "no frame of the copy is whole yet");
}

#[test]
fn a_holder_that_lets_go_tells_the_other() {
    let mut link = Link::new();
    let [cancelled, rejected] = [(); 2].map(|()| link.open(CLOUD, two_way(false)).unwrap());
    link.drain();
    link.write(EDGE, rejected.stream, "the start".into(), false);
    let (news, why) = (rejected.news.notified(), Failure::limit("enough"));
    link.mux(EDGE).release(rejected.stream, || why.clone());
    link.mux(CLOUD).release(cancelled.stream, || why.clone());
    link.drain();
    assert!(news.now_or_never().is_some());
    assert_eq!(link.mux(EDGE).read_data(cancelled.stream), Err(End::Cancelled));
    assert_eq!(link.mux(CLOUD).read_data(rejected.stream).unwrap().unwrap().bytes, "the start");
    assert_eq!(link.mux(CLOUD).read_data(rejected.stream), Err(End::Rejected(why)));
}

/// A 503 would tell the client of a write that it has had no effect.
#[test]
fn the_end_of_a_connection_is_no_answer() {
    let mut link = Link::new();
    let stream = link.open(EDGE, Body::Request(request("/"))).unwrap().stream;
    link.drain();
    link.mux(CLOUD).abandon_streams();
    link.mux(CLOUD).release(stream, || Failure::unavailable("aborted"));
    link.drain();
    assert_eq!(link.mux(EDGE).read_message(stream), Ok(None));
    link.mux(EDGE).close();
    assert_eq!(link.mux(EDGE).read_message(stream), Err(End::Lost));
}

#[test]
fn lasting_requests_leave_room_for_others() {
    let mut link = Link::new();
    let mut fill = |target| (0..1000).map_while(|_| link.open(EDGE, Body::Request(request(target))).ok()).count();
    assert_eq!([fill("/?watch=1"), fill("/")], [MAX_REQUESTS - 32, 32]);

    // The acceptor holds a peer to the same limit, and a Cancel frees a place at once.
    link.mux(EDGE).post(1001, Body::Request(request("/")));
    link.drain();
    link.mux(EDGE).release(1, || Failure::unavailable("unsaid"));
    link.open(EDGE, Body::Request(request("/"))).unwrap();
    link.drain();
    let refusals = &link.0[EDGE].frames;
    assert!(matches!(&refusals[..], [Frame { stream: 1001, body: Some(Body::Rejected(why)) }] if why.code() == 429));
    assert_eq!(link.0[CLOUD].opened.len(), MAX_REQUESTS + 1);
}

#[test]
fn a_side_may_not_open_a_stream_with_the_others_number() {
    let mut link = Link::new();
    link.mux(EDGE).post(2, Body::Request(request("/")));
    link.drain();
    assert_eq!(link.0[CLOUD].opened.len(), 0);
}

#[test]
fn feeds_wait_for_the_edges_disk_and_nothing_else_does() {
    let mut link = Link::new();
    link.mux(EDGE).post(1, Body::Application(Default::default()));
    link.drain();
    let objects = Body::Objects(wire::Objects { kinds: 0, printer: 0, records: vec![vec![0; FEED_WINDOW].into()] });
    link.mux(CLOUD).post(1, objects.clone());
    link.drain();
    assert_eq!(link.mux(CLOUD).may_send(1, &objects), Ok(false));
    assert_eq!(link.mux(CLOUD).may_send(1, &Body::Approved(Default::default())), Ok(true));

    let holder = link.0[CLOUD].opened[0].news.clone();
    let news = holder.notified();
    link.mux(EDGE).feed_written(objects.feed_weight());
    link.drain();
    assert!(news.now_or_never().is_some());
    assert_eq!(link.mux(CLOUD).may_send(1, &objects), Ok(true));
}

fn connect() -> Body {
    Body::Connect(wire::Connect::default())
}

#[test]
fn the_window_of_a_connection_grows_with_its_use_and_all_together_stay_bounded() {
    let mut link = Link::new();
    let pump = |link: &mut Link, stream, rounds| {
        for _ in 0..rounds {
            let credit = link.mux(EDGE).credit(stream).unwrap();
            for length in (0..credit).step_by(MAX_DATA).map(|start| MAX_DATA.min(credit - start)) {
                assert!(link.write(EDGE, stream, vec![0; length].into(), false));
            }
            link.drain();
            while link.mux(CLOUD).read_data(stream).unwrap().is_some() {}
            link.drain();
        }
        link.mux(EDGE).credit(stream).unwrap()
    };
    let streams: Vec<_> = (0..wire::MAX_CONNECTS).map(|_| link.open(EDGE, connect()).unwrap().stream).collect();
    assert_eq!(link.open(EDGE, connect()).err().unwrap().code(), 429);
    assert_eq!(pump(&mut link, streams[0], 0), wire::CONNECT_WINDOW);
    assert_eq!(pump(&mut link, streams[0], 6), wire::MAX_CONNECT_WINDOW);

    let others: usize = streams[1..100].iter().map(|&stream| pump(&mut link, stream, 6)).sum();
    assert!(others < (32 << 20) + 100 * wire::CONNECT_WINDOW, "{others}");
    assert!(pump(&mut link, streams[0], 2) < wire::MAX_CONNECT_WINDOW / 4, "it gives room back");
}

#[test]
fn an_update_overtakes_a_thousand_busy_connections() {
    let mut link = Link::new();
    let streams: Vec<_> = (0..1000).map(|_| link.open(EDGE, connect()).unwrap().stream).collect();
    link.drain();
    for stream in streams {
        assert!(link.write(CLOUD, stream, noise(stream, 3000), false));
    }
    let change = wire::Change { what: Some(wire::change::What::Delta(noise(0, 2000))), ..wire::Change::default() };
    link.mux(CLOUD).post(9999, Body::Changes(wire::Changes { version: 1, changes: vec![change] }));
    for _ in 0..10 {
        link.carry(CLOUD);
        link.carry(EDGE);
    }
    assert_eq!(link.0[EDGE].frames.len(), 1);
}
