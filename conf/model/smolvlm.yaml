name: HuggingFaceTB/SmolVLM-256M-Instruct
dtype: float32
# One tile per image instead of up to 17.
processor: {do_image_splitting: false}
