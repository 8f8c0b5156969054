//! Seeded property tests of the parsers, the selectors and the transfer of frames.

use std::time::{Duration, Instant};

use holdfast_proto::api::fields::FieldSelector;
use holdfast_proto::api::labels::LabelSelector;
use holdfast_proto::api::object::Header;
use holdfast_proto::api::scope::{Resource, Scope};
use holdfast_proto::api::table;
use holdfast_proto::sync::delta;
use holdfast_proto::sync::transfer::{self, Outbox, Peer, Reassembler, Received};
use holdfast_proto::token::JoinToken;
use holdfast_proto::wire::{self, Body, Data, Frame};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;

fn scope() -> impl Strategy<Value = Scope> {
    let label = "!?[ab]|[ab](=|!=)[12]?|[ab] (in|notin) \\([12](,[23])?\\)|[ab][<>][12]";
    let field = "(metadata\\.name|spec\\.nodeName)!?=[xy]?";
    ("[mn]?", vec(label, 0..3), vec(field, 0..2)).prop_map(|(namespace, labels, fields)| Scope {
        labels: labels.join(",").parse().unwrap(),
        fields: fields.join(",").parse().unwrap(),
        ..Scope::all(Resource::new("", "v1", "pods"), Some(&*namespace).filter(|it| !it.is_empty()))
    })
}

fn pod() -> impl Strategy<Value = Header> {
    ("[mn]", "[xy]", "[xy]?", proptest::collection::btree_map("[ab]", "[123]?", 0..3)).prop_map(|(namespace, name, node, labels)| {
        let pod = json!({ "metadata": { "namespace": namespace, "name": name, "labels": labels }, "spec": { "nodeName": node } });
        Header::parse(&Resource::new("", "v1", "pods"), pod.to_string().as_bytes()).unwrap()
    })
}

fn data(stream: u64, bytes: Vec<u8>) -> Frame {
    Frame::new(stream, Body::Data(Data { bytes: bytes.into(), last: true }))
}

fn noise(size: usize) -> Vec<u8> {
    (0..size as u64).map(|index| holdfast_proto::sync::digest::hash(&index.to_le_bytes()) as u8).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_label_selector_survives_printing(text in "([ab1=!(),<> /.é]| in | notin ){0,10}|[ab] (in|notin) \\([ab,]{0,5}\\)") {
        if let Ok(selector) = text.parse::<LabelSelector>() {
            prop_assert_eq!(selector.to_string().parse(), Ok(selector));
        }
    }

    #[test]
    fn a_field_selector_survives_printing(text in "[ab=!,\\\\ é]{0,10}") {
        if let Ok(selector) = text.parse::<FieldSelector>() {
            prop_assert_eq!(selector.to_string().parse(), Ok(selector));
        }
    }

    #[test]
    fn a_scope_that_covers_another_selects_all_that_it_does(wide in scope(), narrow in scope(), pods in vec(pod(), 20)) {
        prop_assert!(wide.covers(&wide));
        prop_assert_eq!(Scope::try_from(wire::Scope::from(&wide)), Ok(wide.clone()));
        for pod in pods.iter().filter(|pod| narrow.matches(pod)) {
            prop_assert!(!wide.covers(&narrow) || wide.matches(pod));
            prop_assert!(std::ops::RangeBounds::contains(&narrow.key_range(true), &pod.metadata.key()));
        }
    }

    #[test]
    fn a_token_that_was_changed_is_refused(ca_hash: [u8; 32], secret: [u8; 16], at in 0..104usize, other in "\\PC{0,2}") {
        let token = JoinToken { ca_hash, secret };
        let mut text = token.reveal();
        let saved = format!("\u{feff}{text}\r\n");
        prop_assert!(saved.parse() == Ok(token.clone()));
        text.replace_range(at..=at, &other);
        prop_assert!(text.parse::<JoinToken>().is_err() || text.trim() == token.reveal());
    }

    #[test]
    fn a_delta_gives_its_text_or_an_error(base in "[a-c]{0,200}", tail in "[a-z]{0,20}", other in "[a-c]{0,200}") {
        let text = base.clone() + &tail;
        let packed = delta::encode(base.as_bytes(), text.as_bytes());
        prop_assert_eq!(delta::decode(base.as_bytes(), &packed, 220).unwrap(), text.as_bytes());
        prop_assert!(delta::decode(other.as_bytes(), &packed, 220).ok().is_none_or(|decoded| decoded == text));
    }

    #[test]
    fn garbled_frames_do_not_panic(size in 0..600usize, damage in vec(any::<(prop::sample::Index, u8)>(), 1..4), junk: Vec<u8>) {
        let mut encoded = transfer::encode(&data(2, vec![b'a'; size])).to_vec();
        damage.iter().for_each(|(at, byte)| *at.get_mut(&mut encoded) = *byte);
        let mut reassembler = Reassembler::new(Peer::Edge);
        let _ = (reassembler.receive(encoded.into()), reassembler.receive(junk.into()));
        let intact = data(2, vec![b'a'; size]);
        prop_assert_eq!(reassembler.receive(transfer::encode(&intact)), Ok(Received::Frame(intact)));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 100, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn repeated_frames_arrive_whole_among_others(frames in vec((0..3000usize, any::<bool>()), 1..20)) {
        let (mut outbox, mut reassembler, now) = (Outbox::default(), Reassembler::new(Peer::Edge), Instant::now());
        let mut sent = Vec::new();
        for ((size, repeats), stream) in frames.into_iter().zip(1..) {
            let frame = data(stream, noise(size));
            if repeats { outbox.push_repeated(&frame, ()) } else { outbox.push(transfer::encode(&frame), ()) }.unwrap();
            sent.push(frame);
        }
        let mut arrived = Vec::new();
        while let Some((message, _)) = outbox.pop(now) {
            if let Received::Frame(frame) | Received::Chunk(Some(frame)) = reassembler.receive(message).unwrap() {
                arrived.push(frame);
            }
            outbox.acked(1, now);
        }
        arrived.sort_by_key(|frame| frame.stream);
        prop_assert_eq!(arrived, sent);
    }

    #[test]
    fn a_frame_that_connections_are_cut_in_is_sent_once(size in 5000..60_000usize, cuts in vec(0..4usize, 0..8), other in 0..9000usize) {
        let encoded = transfer::encode(&data(0, noise(size)));
        let (mut remnants, mut sent, now) = (transfer::Remnants::default(), 0, Instant::now());
        for (messages, stream) in cuts.into_iter().chain([usize::MAX]).zip(1..) {
            let (mut outbox, mut reassembler) = (Outbox::default(), Reassembler::new(Peer::Cloud));
            let unrelated = wire::Remnant { length: other as u32, hash: 1 };
            outbox.expect_remnants(&[remnants.describe(), vec![unrelated]].concat());
            reassembler.remnants = remnants;
            outbox.push_resumable(stream, encoded.clone(), ()).unwrap();
            for _ in 0..messages {
                let (message, _) = outbox.pop(now).unwrap();
                sent += 1;
                outbox.acked(1, now);
                if let Received::Chunk(Some(frame)) = reassembler.receive(message).unwrap() {
                    prop_assert_eq!((frame, sent), (data(stream, noise(size)), encoded.len().div_ceil(4096)));
                    return Ok(());
                }
            }
            remnants = reassembler.into_remnants();
        }
    }

    #[test]
    fn interleaved_frames_all_arrive_and_small_ones_first(sizes in vec(0..30_000usize, 1..10)) {
        let mut frames: Vec<_> = sizes.iter().zip(1..).map(|(&size, stream)| data(stream, noise(size))).collect();
        frames.push(data(99, Vec::new()));
        let (mut outbox, mut reassembler, now) = (Outbox::default(), Reassembler::new(Peer::Edge), Instant::now());
        frames.iter().for_each(|frame| outbox.push(transfer::encode(frame), ()).unwrap());
        let mut arrived: Vec<Frame> = Vec::new();
        while let Some((message, _)) = outbox.pop(now) {
            prop_assert!(message.len() <= transfer::MAX_MESSAGE);
            match reassembler.receive(message).unwrap() {
                Received::Frame(frame) => arrived.push(frame),
                Received::Chunk(frame) => {
                    prop_assert!(arrived.iter().any(|frame| frame.stream == 99));
                    arrived.extend(frame);
                    outbox.acked(1, now);
                }
                Received::Ack(_) => {}
            }
        }
        arrived.sort_by_key(|frame| frame.stream);
        prop_assert_eq!(arrived, frames);
    }
}

#[test]
fn fewer_chunks_are_sent_while_they_queue_in_the_network() {
    let (mut outbox, mut now) = (Outbox::default(), Instant::now());
    outbox.push(noise(1 << 20).into(), ()).unwrap();
    // The first of each round finds the queue empty.
    let mut round = |round_trip| {
        let sent = std::iter::from_fn(|| outbox.pop(now)).count();
        outbox.acked(1, now + Duration::from_millis(600));
        now += Duration::from_millis(round_trip);
        outbox.acked(sent as u32 - 1, now);
        sent
    };
    assert_eq!([600, 600, 600, 3000, 3000].map(&mut round), [2, 4, 10, 28, 2]);
}

/// Sends `bytes` over a link in virtual time. Gives how long that took, and the longest that a chunk queued.
fn transmit(
    outbox: &mut Outbox<()>,
    now: &mut Instant,
    bytes: usize,
    link: impl Fn(Duration) -> (u32, Duration),
) -> (Duration, Duration) {
    outbox.push(noise(bytes).into(), ()).unwrap();
    drain(outbox, now, link)
}

fn drain(
    outbox: &mut Outbox<()>,
    now: &mut Instant,
    link: impl Fn(Duration) -> (u32, Duration),
) -> (Duration, Duration) {
    let (start, mut line_free, mut acks, mut queued) = (*now, *now, std::collections::VecDeque::new(), Duration::ZERO);
    loop {
        while let Some((message, _)) = outbox.pop(*now) {
            let (bits_per_second, round_trip) = link(*now - start);
            queued = queued.max(line_free.saturating_duration_since(*now));
            line_free = line_free.max(*now) + Duration::from_secs(8) * message.len() as u32 / bits_per_second;
            acks.push_back(line_free + round_trip);
        }
        let Some(ack) = acks.pop_front() else { return (*now - start, queued) };
        *now = ack.max(*now);
        outbox.acked(1, *now);
    }
}

#[test]
fn a_round_trip_that_rises_costs_little_more_than_one_that_was_always_long() {
    let [short, long] = [20, 2000].map(|milliseconds| (10_000_000, Duration::from_millis(milliseconds)));
    let (mut used, now) = (Outbox::default(), &mut Instant::now());
    transmit(&mut used, now, 10_000, |_| short);
    let on_new = transmit(&mut Outbox::default(), now, 150_000, |_| long).0;
    assert!(transmit(&mut used, now, 150_000, |_| long).0 <= on_new);

    let midway = |time| if time < Duration::from_millis(100) { short } else { long };
    let on_new = transmit(&mut Outbox::default(), now, 2_000_000, |_| long).0;
    let time = transmit(&mut Outbox::default(), now, 2_000_000, midway).0;
    assert!(time < 2 * on_new, "{time:?} and {on_new:?}");
}

#[test]
fn a_slow_link_is_kept_busy_and_its_queue_short() {
    for round_trip in [20, 300, 600].map(Duration::from_millis) {
        // What it has learnt of a better link must not count.
        let (mut outbox, now) = (Outbox::default(), &mut Instant::now());
        transmit(&mut outbox, now, 800_000, |_| (1_000_000_000, Duration::from_millis(1)));
        *now += Duration::from_secs(2);
        let (time, queued) = transmit(&mut outbox, now, 800_000, |_| (64_000, round_trip));
        // A lease also waits for the chunk that has just joined the queue.
        let lease = round_trip + queued + Duration::from_millis(520);
        assert!(time < Duration::from_secs(105) && lease < Duration::from_millis(1800), "{time:?} and {lease:?}");
    }
}

#[test]
fn bulk_fills_a_link_and_leaves_room_for_a_keystroke() {
    for (bits_per_second, round_trip, most_queued) in [(1_000_000, 5, 300), (1_000_000, 100, 300), (64_000, 600, 1600)]
    {
        let (mut outbox, now) = (Outbox::default(), &mut Instant::now());
        // What it has learnt of a better link must not count.
        outbox.push_bulk(noise(4_000_000).into(), ()).unwrap();
        drain(&mut outbox, now, |_| (1_000_000_000, Duration::from_millis(1)));
        *now += Duration::from_secs(2);
        outbox.push_bulk(noise(1_000_000).into(), ()).unwrap();
        let (time, queued) = drain(&mut outbox, now, |_| (bits_per_second, Duration::from_millis(round_trip)));
        let used = 8e6 / time.as_secs_f64() / f64::from(bits_per_second);
        assert!(used > 0.85 && queued < Duration::from_millis(most_queued), "{bits_per_second}: {used} and {queued:?}");
    }
}

#[test]
fn bulk_fills_a_satellite_link() {
    let (mut outbox, now) = (Outbox::default(), &mut Instant::now());
    outbox.push_bulk(vec![0; 100_000_000].into(), ()).unwrap();
    let (time, queued) = drain(&mut outbox, now, |_| (10_000_000, Duration::from_secs(2)));
    assert!(time < Duration::from_secs(100) && queued < Duration::from_millis(1200), "{time:?} and {queued:?}");
}

#[test]
fn a_run_of_small_frames_is_held_back_by_the_window() {
    let (mut outbox, now) = (Outbox::default(), Instant::now());
    let run = |outbox: &mut Outbox<()>| {
        let send = || outbox.push_paced(noise(200).into(), ()).ok().and_then(|()| outbox.pop(now));
        std::iter::from_fn(send).take(10_000).count()
    };
    assert_eq!(run(&mut outbox), 2 * 21 + 20);
    outbox.push(noise(20).into(), ()).unwrap();
    assert_eq!(outbox.pop(now).unwrap().0.len(), 20, "a barrier's answer still passes");
    outbox.acked(2, now);
    assert!(run(&mut outbox) > 2 * 21);
}

#[test]
fn an_outbox_is_bounded_in_bytes() {
    let (mut outbox, frame) = (Outbox::default(), bytes::Bytes::from(noise(1 << 20)));
    assert_eq!((0..100).take_while(|_| outbox.push(frame.clone(), ()).is_ok()).count(), 33);
}

#[test]
fn a_small_frame_may_not_inflate_past_the_limit() {
    let bomb = transfer::encode(&data(2, vec![0; wire::MAX_FRAME_TO_CLOUD]));
    assert!(bomb.len() < 1000);
    assert!(Reassembler::new(Peer::Edge).receive(bomb).unwrap_err().0.contains("inflate"));
    let objects = transfer::encode(&Frame::new(1, Body::Objects(Default::default())));
    assert!(Reassembler::new(Peer::Edge).receive(objects).unwrap_err().0.contains("only the cloud"));
    let response = wire::Response { headers: vec![Default::default(); 100_000], ..Default::default() };
    let response = transfer::encode(&Frame::new(1, Body::Response(response)));
    assert!(Reassembler::new(Peer::Edge).receive(response).unwrap_err().0.contains("head of a reply"));
}

#[test]
fn ages_read_as_the_apiservers_do() {
    let (minute, hour, day) = (60, 3600, 86_400);
    let seconds = [
        -2,
        -1,
        119,
        120,
        121,
        10 * minute + 1,
        179 * minute,
        3 * hour + minute,
        47 * hour,
        49 * hour,
        729 * day,
        731 * day,
        3000 * day,
    ];
    assert_eq!(
        seconds.map(table::age),
        ["<invalid>", "0s", "119s", "2m", "2m1s", "10m", "179m", "3h1m", "47h", "2d1h", "729d", "2y1d", "8y"]
    );
}

mod bundles {
    use holdfast_proto::sync::transfer::{MAX_MESSAGE, bundle, encode};
    use holdfast_proto::wire::{Application, Bundle, Credential, Empty};

    use super::*;

    fn application(stream: u64, token: Option<usize>) -> Frame {
        let scope = wire::Scope { fields: format!("metadata.name=till-{stream}"), ..Default::default() };
        let credential = token.map(|length| Credential::bearer(hex::encode(noise(length))));
        Frame::new(stream, Body::Application(Application { scope: Some(scope), credential, ..Default::default() }))
    }

    /// The frames of each message.
    fn arrived(messages: Vec<bytes::Bytes>) -> Vec<Vec<Frame>> {
        let mut reassembler = Reassembler::new(Peer::Edge);
        let receive = |message| match reassembler.receive(message).unwrap() {
            Received::Frame(Frame { body: Some(Body::Bundled(packed)), .. }) => reassembler.unbundle(&packed).unwrap(),
            Received::Frame(frame) => vec![frame],
            other => panic!("{other:?}"),
        };
        messages.into_iter().map(receive).collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 32, rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn frames_keep_their_order_and_two_tokens_never_meet(runs in prop::collection::vec((0..4_usize, 1..300_u64), 1..5)) {
            let frame = |kind, stream| match kind {
                0 => Frame::new(stream, Body::Cancel(Empty {})),
                _ => application(stream, [None, Some(16), Some(400)][kind - 1]),
            };
            let frames: Vec<_> = runs.iter().flat_map(|&(kind, count)| (0..count).map(move |it| frame(kind, it))).collect();
            let messages = bundle(frames.iter().map(encode).collect());
            prop_assert!(messages.iter().all(|message| message.len() <= MAX_MESSAGE));
            let arrived = arrived(messages);
            for together in &arrived {
                let credential = |it: &Frame| if let Some(Body::Application(it)) = &it.body { it.credential.clone() } else { None };
                prop_assert!(together.iter().all(|it| credential(it) == credential(&together[0])));
            }
            prop_assert_eq!(arrived.concat(), frames);
        }
    }

    #[test]
    fn a_token_crosses_once_for_many_scopes() {
        let messages = bundle((0..1000).map(|stream| encode(&application(stream, Some(400)))).collect());
        assert!(messages.iter().map(|message| message.len()).sum::<usize>() < 12_000);
    }

    #[test]
    fn a_bundle_cannot_multiply_what_a_peer_may_send() {
        let refusal = |peer, frames| {
            let packed = delta::encode(&[], &prost::Message::encode_to_vec(&Bundle { frames }));
            Reassembler::new(peer).unbundle(&packed).unwrap_err().0
        };
        let one = encode(&application(1, None));
        assert!(refusal(Peer::Stranger, vec![one.clone()]).contains("before the Welcome"));
        assert!(refusal(Peer::Edge, vec![one; 257]).contains("more than 256"));
        assert!(refusal(Peer::Edge, vec![encode(&application(1, Some(400)))]).contains("never bundled"));
        assert!(refusal(Peer::Edge, vec![vec![0; 200_000].into()]).contains("limit"));
    }
}
