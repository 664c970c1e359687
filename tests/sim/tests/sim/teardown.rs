//! A program posts its last requests and ends the queue pair at once, as rdma-core's `mckey` does.

use weft_config::Settings;
use weft_engine::Device;
use weft_engine::ib::{CmId, Event};
use weft_sim::roce::{self, Terms};
use weft_sim::{End, LOSSLESS, World, ib, millis};
use weft_verbs::{Data, Extra, Operation, QpType, SendFlags, SendRequest, State, Status};

const SEND: Operation = Operation::Send(Extra::None);
/// So many, and so small, that they wait for the engine's next turn in the hope of more.
const MESSAGES: u64 = 12;
const SMALL: usize = 8;
/// These take the engine a dozen turns, and still fit the link's queue.
const LARGE: usize = 32 << 10;

#[derive(Clone, Copy, Debug)]
enum Teardown {
    Destroy,
    Enter(State),
    Exit,
    Deregister,
    DestroyId,
}

const OF_A_QUEUE_PAIR: [Teardown; 4] =
    [Teardown::Destroy, Teardown::Enter(State::Error), Teardown::Enter(State::Reset), Teardown::Exit];

impl Teardown {
    fn apply(self, end: &mut End) {
        let device = &end.host.device;
        match self {
            Self::Destroy => device.destroy_qp(&end.qp),
            Self::Enter(state) => end.enter(state),
            Self::Exit => drop(device.hold()),
            Self::Deregister => end.deregister(end.key),
            Self::DestroyId => device.release(end.connection.unwrap()),
        }
    }
}

/// Posts a list of unsignaled messages on an idle connection, and receives for them. No engine gets a turn after that.
fn post_last_messages(world: &World, [sender, receiver]: &[End; 2], operation: Operation, len: usize) {
    (0..=MESSAGES).for_each(|id| receiver.receive(id, &[receiver.piece(0, receiver.memory().len())]));
    // After this one, the neighbour is known.
    sender.post(0, operation, 1);
    receiver.wait(world);
    sender.wait(world);

    let data = Data::Registered(&[sender.piece(0, len)]);
    let mut sends = sender.qp.pair.sends.lock();
    for id in 1..=MESSAGES {
        sends.post(&SendRequest { id, operation, flags: SendFlags::empty(), data }).unwrap();
    }
    sender.host.device.ring_sends(&sender.qp, sends);
}

fn count_arrivals(receiver: &End) -> u64 {
    std::iter::from_fn(|| receiver.poll()).filter(|cqe| cqe.status == Status::Success).count() as u64
}

fn expect_arrival(world: &World, mut ends: [End; 2], operation: Operation, len: usize, teardown: Teardown) {
    post_last_messages(world, &ends, operation, len);
    teardown.apply(&mut ends[0]);
    world.run_for(millis(10));
    assert_eq!(count_arrivals(&ends[1]), MESSAGES, "{teardown:?} after {operation:?} of {len} bytes");
}

fn roce_ends(qp_type: QpType) -> (World, [End; 2]) {
    let mut world = World::new(0, LOSSLESS);
    let ends = [(); 2].map(|()| End::of_type(&world.add(roce::settings()), qp_type, LARGE));
    (world, ends)
}

#[test]
fn sends_leave_before_a_teardown_on_iwarp() {
    for teardown in OF_A_QUEUE_PAIR.into_iter().chain([Teardown::Deregister, Teardown::DestroyId]) {
        let mut world = World::new(0, LOSSLESS);
        let [a, b] = [(); 2].map(|()| world.add(Settings::default()));
        expect_arrival(&world, world.pair(&a, &b, SMALL).into(), SEND, SMALL, teardown);
    }
}

#[test]
fn sends_leave_before_a_teardown_on_roce() {
    for (qp_type, len) in [(QpType::Rc, SMALL), (QpType::Uc, SMALL), (QpType::Uc, LARGE)] {
        for teardown in OF_A_QUEUE_PAIR {
            let (world, ends) = roce_ends(qp_type);
            roce::connect(&ends[0], &ends[1], Terms::default());
            expect_arrival(&world, ends, SEND, len, teardown);
        }
    }
}

#[test]
fn datagrams_leave_before_a_teardown() {
    for teardown in OF_A_QUEUE_PAIR.into_iter().chain([Teardown::Deregister]) {
        let (world, ends) = roce_ends(QpType::Ud);
        ends.iter().for_each(roce::start_datagrams);
        let datagram = Operation::Datagram { to: roce::destination_of(&ends[1]), immediate: None };
        expect_arrival(&world, ends, datagram, SMALL, teardown);
    }
}

#[test]
fn a_disconnect_request_does_not_overtake_sends() {
    let calls: [fn(&Device, CmId); 2] = [Device::disconnect_ib, Device::release_ib];
    for disconnect in calls {
        let (world, ends) = roce_ends(QpType::Rc);
        let (client, server) = ib::connect(&world, &ends[0], &ends[1]);
        post_last_messages(&world, &ends, SEND, SMALL);
        disconnect(&ends[0].host.device, client.id);

        assert!(matches!(server.events.wait(&world).event, Event::Disconnected { .. }));
        assert_eq!(count_arrivals(&ends[1]), MESSAGES);
    }
}
