"""openpi's DROID pipeline in plain tf.data, step by step as its documentation describes it, faults included."""

import tensorflow_datasets as tfds

from robonb.core.extras import tensorflow

tf = tensorflow()
EXTERIOR = ("exterior_image_1_left", "exterior_image_2_left")
INSTRUCTIONS = ("language_instruction", "language_instruction_2", "language_instruction_3")


def trajectories(root, shuffle_files):
    """Whole episodes with a leading step axis and their images still encoded."""
    config = tfds.ReadConfig(skip_prefetch=True, try_autocache=False, interleave_cycle_length=tf.data.AUTOTUNE)
    builder, undecoded = tfds.builder_from_directory(root), {"steps": tfds.decode.SkipDecoding()}
    return builder.as_dataset("train", decoders=undecoded, shuffle_files=shuffle_files, read_config=config)


def steps(root, chunk=16, action="joint_position", ranges=None, choice=None, repeat=False):
    """Steps with encoded images. `choice` fixes the camera and the instruction field in place of a draw."""

    def restructure(episode):
        stored, paths = episode["steps"], episode["episode_metadata"]
        seen, length = stored["observation"], tf.shape(stored["action"])[0]
        camera, field = choice or (tf.random.uniform([], 0, 2, tf.int32), tf.random.uniform([], 0, 3, tf.int32))
        actions = tf.concat([stored["action_dict"][action], stored["action_dict"]["gripper_position"]], -1)
        ahead = tf.minimum(tf.range(length)[:, None] + tf.range(chunk), length - 1)
        name = paths["recording_folderpath"] + "--" + paths["file_path"] + "--"
        return {
            "actions": tf.gather(actions, ahead),
            "observation": {
                "image": tf.cond(tf.equal(camera, 0), lambda: seen[EXTERIOR[0]], lambda: seen[EXTERIOR[1]]),
                "wrist_image": seen["wrist_image_left"],
                "joint_position": seen["joint_position"],
                "gripper_position": seen["gripper_position"],
            },
            "prompt": tf.stack([stored[key] for key in INSTRUCTIONS])[field],
            "step_id": name + tf.as_string(tf.range(length)),
        }

    episodes = trajectories(root, shuffle_files=repeat)
    episodes = episodes.filter(
        lambda one: tf.strings.regex_full_match(one["episode_metadata"]["file_path"], ".*success.*")
    )
    flat = (episodes.repeat() if repeat else episodes).map(restructure, tf.data.AUTOTUNE).unbatch()
    if ranges is None:
        return flat
    names = [f"{key}--{step}" for key, pairs in ranges.items() for pair in pairs for step in range(*pair)]
    allowed = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(names, [True] * len(names)), False)
    return flat.filter(lambda step: allowed.lookup(step["step_id"]))


def decoded(step, size=None):
    images = {name: tf.io.decode_jpeg(step["observation"][name], 3) for name in ("image", "wrist_image")}
    if size:
        images = {
            name: tf.cast(tf.image.resize_with_pad(image, size, size) + 0.5, tf.uint8) for name, image in images.items()
        }
    return step | {"observation": step["observation"] | images}
