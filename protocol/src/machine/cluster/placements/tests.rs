use super::*;
use PlacementCommand::*;

fn profile(number: u64, machine_version: u32) -> Profile {
    Profile { name: format!("n{number}"), machine_version, ..Profile::default() }
}

fn cluster(nodes: u64, hosts: u64) -> Placements {
    Placements::found(Members::founders((1..=nodes).map(|it| (NodeId(it), profile(it, 1)))), (1..=hosts).map(GroupId))
}

fn finish_moves(placements: &mut Placements) {
    while let Some((group, placement)) = placements.groups.iter().find(|(_, placement)| placement.is_moving) {
        placements.change(Settled { group: *group, revision: placement.revision });
    }
}

fn join(placements: &mut Placements, number: u64) {
    placements.change(Admit { node: NodeId(number), profile: profile(number, 1), replaces: None });
    finish_moves(placements);
}

fn wanted(placements: &Placements, group: u64) -> Vec<u64> {
    placements.groups[&GroupId(group)].wanted.iter().map(|node| node.0).collect()
}

#[test]
fn replicas_and_leaders_are_even_when_placed_and_after_a_rebalance() {
    let mut grown = cluster(3, 12);
    (4..=6).for_each(|number| join(&mut grown, number));
    assert_eq!(Vec::from_iter(grown.loads().into_values()), [12, 12, 12, 0, 0, 0]);
    grown.change(Rebalance);
    for placements in [cluster(6, 12), grown] {
        assert_eq!(Vec::from_iter(placements.loads().into_values()), [6; 6]);
        assert_eq!(Vec::from_iter(placements.leads().into_values()), [2; 6]);
    }
}

#[test]
fn a_node_leaves_its_virtual_hosts_before_it_leaves_the_cluster() {
    let mut placements = cluster(1, 1);
    placements.change(Remove(NodeId(1)));
    (2..=4).for_each(|number| join(&mut placements, number));
    assert_eq!(wanted(&placements, 1), [1, 2, 3]);
    placements.change(Remove(NodeId(1)));
    assert_eq!((wanted(&placements, 0), wanted(&placements, 1)), (vec![1, 2, 3, 4], vec![2, 3, 4]));
    finish_moves(&mut placements);
    assert_eq!((wanted(&placements, 0), placements.members.named("n1")), (vec![2, 3, 4], None));
    assert_eq!(placements.groups[&GroupId(1)].founders_for(NodeId(1)), None);
}

#[test]
fn a_move_to_a_node_that_stays_away_is_undone() {
    let mut placements = cluster(3, 2);
    join(&mut placements, 4);
    placements.change(Rebalance);
    assert_eq!(placements.loads()[&NodeId(4)], 1);
    placements.change(Absence { node: NodeId(4), is_absent: true });
    assert_eq!([1, 2].map(|group| wanted(&placements, group)), [[1, 2, 3], [1, 2, 3]]);
}

#[test]
fn an_absent_node_is_replaced_only_where_there_is_a_spare_and_a_majority() {
    let mut placements = cluster(3, 1);
    let lose = |placements: &mut Placements, number| {
        placements.change(Absence { node: NodeId(number), is_absent: true });
        placements.change(Replace(NodeId(number)));
        wanted(placements, 1)
    };
    assert_eq!(lose(&mut placements, 3), [1, 2, 3]);
    (4..=5).for_each(|number| join(&mut placements, number));
    let mut without_majority = placements.clone();
    assert_eq!(lose(&mut without_majority, 2), [1, 2, 3]);
    placements.change(Replace(NodeId(1)));
    assert_eq!(lose(&mut placements, 3), [1, 2, 4]);
    assert!(placements.groups[&GroupId(1)].is_moving && placements.members.named("n3").is_some());
}

#[test]
fn a_machine_version_is_switched_on_once_all_have_it_and_then_keeps_older_nodes_out() {
    let mut placements = cluster(2, 1);
    for number in [1, 2] {
        assert_eq!(placements.members.machine_version, 1);
        placements.change(Describe { node: NodeId(number), profile: profile(number, 2) });
    }
    join(&mut placements, 3);
    assert_eq!((placements.members.machine_version, placements.members.all.len()), (2, 2));
}

#[test]
fn any_commands_leave_every_group_with_members_for_its_holders() {
    for seed in 0..200 {
        let (mut random, mut placements) = (fastrand::Rng::with_seed(seed), cluster(3, 3));
        for _ in 0..100 {
            let (node, group, name) = (NodeId(random.u64(1..9)), GroupId(random.u64(..4)), random.u64(1..6));
            let revision = placements.groups[&group].revision;
            let commands = [
                Admit { node, profile: profile(name, 1), replaces: placements.members.named(&format!("n{name}")) },
                Absence { node, is_absent: random.bool() },
                Remove(node),
                AddReplica { group, node },
                RemoveReplica { group, node },
                Rebalance,
                Settled { group, revision },
                Settled { group, revision },
            ];
            placements.change(random.choice(commands).unwrap());
            for placement in placements.groups.values() {
                assert!(!placement.wanted.is_empty() && placement.wanted.is_subset(&placement.holders), "seed {seed}");
                assert!(placement.holders.iter().all(|node| placements.members.all.contains_key(node)), "seed {seed}");
            }
        }
    }
}
